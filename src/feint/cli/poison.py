"""`feint poison`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from feint.cli.options import (
    DATA_HELP,
    DataOptions,
    ModelName,
    ModelOptions,
    OutputOptions,
    RunOptions,
    new_app,
    number,
    numbers,
    with_groups,
)
from feint.cli.replies import Reply
from feint.errors import InputError

Train = Annotated[Path, Argument(metavar="TRAIN", help=f"The training set. {DATA_HELP}")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Repeats a run.")]
Only = Annotated[str | None, Option(metavar="A,B", help="Keep only the samples with these labels.")]

app = new_app(
    """Change a training set so that the retrained model fails.

    \b
    Example:
      feint poison svm test.npz --only 7,1 --out poisoned
    """
)


@app.command()
@with_groups
def svm(
    train: Train,
    reading: DataOptions,
    loading: ModelOptions,
    options: OutputOptions,
    model: Annotated[
        str | None, Option(help="An SVM's file, for its settings. By default, a new SVC.")
    ] = None,
    kernel: Annotated[str, Option(help="The new SVC's: linear, rbf or poly.")] = "linear",
    penalty: Annotated[float, Option("--c", help="The new SVC's C.")] = 1.0,
    validation: Annotated[
        Path | None, Option(help="The attacker's own samples. By default, a third of TRAIN.")
    ] = None,
    test: Annotated[
        Path | None, Option(help="Samples to report errors on. By default, a third of TRAIN.")
    ] = None,
    only: Only = None,
    points: Annotated[int, Option(min=1, help="How many points to add.")] = 1,
    steps: Annotated[int, Option(min=1, help="The most steps from each start.")] = 150,
    seed: Seed = 0,
) -> Reply:
    """Find the training points that raise an SVM's error the most.

    \b
    Example:
      feint poison svm test.npz --only 7,1 --points 2 --out poisoned
    """
    import numpy as np
    from sklearn.svm import SVC

    from feint import poison
    from feint.cli import inputs
    from feint.cli.output import Output
    from feint.core import checks

    checks.one_of("--kernel", kernel, ("linear", "rbf", "poly"))
    checks.positive("--c", penalty)
    output, opened = Output(options), inputs.model_from(model, loading) if model else None
    whole, findings = _labelled(train, reading, opened, seed, only)
    order = np.random.default_rng(seed).permutation(len(whole[1]))
    thirds, parts = np.array_split(order, 3), dict[str, Any]()
    for name, path, rows in (("validation", validation, thirds[0]), ("test", test, thirds[1])):
        parts[name] = (
            _labelled(path, reading, opened, seed, only)[0] if path else _rows(whole, rows)
        )
        order = order if path else np.setdiff1d(order, rows)
    estimator = opened.model if opened else SVC(kernel=kernel, C=penalty)
    done = poison.svm(
        estimator,
        train=_rows(whole, np.sort(order)),
        **parts,
        points=points,
        steps=steps,
        seed=seed,
    )
    return output.finish(done, findings, lambda folder: _write(folder, done))


@app.command()
@with_groups
def teach(
    model: ModelName,
    train: Train,
    weights: Annotated[str, Option(help="The weights to reach, with commas between.")],
    reading: DataOptions,
    loading: ModelOptions,
    options: OutputOptions,
    intercept: Annotated[float | None, Option(help="The intercept. By default, any.")] = None,
    tradeoff: Annotated[
        float | None, Option(help="What a unit of change must gain. By default, go all the way.")
    ] = None,
    change: Annotated[str, Option(help="features, responses or both.")] = "features",
    only: Only = None,
    seed: Seed = 0,
) -> Reply:
    """Find the least change to a training set that makes a linear model learn given weights.

    \b
    Example:
      feint poison teach linear.skops mail.csv --label spam --weights 1,0,-1 --out taught
    """
    import numpy as np

    from feint import poison
    from feint.cli import inputs
    from feint.cli.output import Output

    output, opened = Output(options), inputs.model_from(model, loading)
    (x, y), findings = _labelled(train, reading, opened, seed, only)
    wanted = np.atleast_1d(numbers("--weights", weights))
    done = poison.teach(
        opened.model, x, y, wanted, intercept=intercept, tradeoff=tradeoff, change=change, seed=seed
    )
    return output.finish(done, findings, lambda folder: _write(folder, done))


@app.command()
@with_groups
def collision(
    model: ModelName,
    targets: Annotated[Path, Option(help="The samples to have misclassified.")],
    bases: Annotated[Path, Option(help="The labelled samples to turn into poison.")],
    reading: DataOptions,
    loading: ModelOptions,
    run: RunOptions,
    options: OutputOptions,
    train: Annotated[Path | None, Option(help="A training set, to retrain a copy on.")] = None,
    test: Annotated[Path | None, Option(help="Samples to measure its accuracy on.")] = None,
    eps: Annotated[str | None, Option(help="A Linf bound around each base, as in 16/255.")] = None,
    watermark: Annotated[float, Option(help="The target's opacity in the poison.")] = 0.0,
    retrain: Annotated[str, Option(help="last or all: which layers are retrained.")] = "last",
    layer: Annotated[str | None, Option(help="By default, the one before the last.")] = None,
    steps: Annotated[int, Option(min=1, help="The gradients per poison.")] = 100,
) -> Reply:
    """Make clean-label poison that has its targets' features. --limit counts targets and bases.

    \b
    Example:
      feint poison collision net.py:build --targets test.npz --bases train.npz \\
        --limit 2 --train train.npz --eps 16/255
    """
    from dataclasses import replace

    from feint import poison
    from feint.cli import inputs
    from feint.cli.output import Output
    from feint.threats.norms import Linf

    output, opened = Output(options), inputs.model_from(model, loading)
    aims = inputs.data_from(targets, replace(reading, no_labels=True), opened, run.seed)
    starts = inputs.data_from(bases, reading, opened, run.seed + 1)
    sets: dict[str, Any] = {}
    for name, path in (("train", train), ("test", test)):
        if path is not None:
            data = inputs.data_from(path, replace(reading, limit=None), opened, run.seed)
            sets[name] = (data.x, data.y)
    done = poison.feature_collision(
        opened.model,
        aims.x,
        starts.x,
        base_labels=starts.y,
        classes=inputs.classes_for(reading, opened, starts),
        threat=None if eps is None else Linf(number("--eps", eps)),
        watermark=watermark,
        retrain=retrain,
        layer=layer,
        steps=steps,
        **sets,
        **run.keywords(),
    )
    return output.finish(
        done, [*opened.findings, *starts.findings], lambda folder: _write(folder, done)
    )


def _labelled(
    path: Path, reading: DataOptions, model: Any, seed: int, only: str | None
) -> tuple[tuple[Any, Any], list[str]]:
    """Samples with labels. With `only`, --limit counts those that are kept."""
    from dataclasses import replace

    import numpy as np

    from feint.cli import inputs

    data = inputs.data_from(path, replace(reading, limit=None), model, seed)
    if data.y is None:
        raise InputError(f"Poisoning needs labels, and {path} gives none.")
    wanted = only and [inputs.label_from("--only", text, model, data) for text in only.split(",")]
    rows = np.flatnonzero(np.isin(data.y, wanted)) if wanted else np.arange(len(data.y))
    rows = np.sort(np.random.default_rng(seed).permutation(rows)[: reading.limit])
    x, y = _rows((data.x, data.y), rows)
    return (inputs.as_floats(x), y), data.findings


def _rows(pair: tuple[Any, Any], rows: Any) -> tuple[Any, Any]:
    from feint.core.arrays import rows_of

    return rows_of(pair[0], rows), rows_of(pair[1], rows)


def _write(folder: Path, outcome: Any) -> None:
    from feint.files.data import write_poison

    write_poison(folder, outcome.x, outcome.y)
