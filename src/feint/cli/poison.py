"""`feint poison`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

import feint
from feint.cli.commands import command, new_app
from feint.cli.options import DATA, DATA_HELP, RUN, ModelName, number, numbers, read_by
from feint.cli.replies import Reply
from feint.core import checks

if TYPE_CHECKING:
    from feint.cli.session import Session

Train = Annotated[Path, Argument(metavar="TRAIN", help=f"The training set. {DATA_HELP}")]
Only = Annotated[str | None, Option(metavar="A,B", help="Keep only the samples with these labels.")]

app = new_app(
    """Change a training set so that the retrained model fails.

    \b
    Example:
      feint poison svm test.npz --only 7,1 --out poisoned
    """
)


@app.command()
@command(*DATA, "seed")
def svm(
    session: "Session",
    train: Train,
    model: Annotated[
        str | None, Option(help="An SVM's file, for its settings. By default, a new SVC.")
    ] = None,
    kernel: Annotated[Literal["linear", "rbf", "poly"], Option(help="The new SVC's.")] = "linear",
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
) -> Reply:
    """Find the training points that raise an SVM's error the most.

    \b
    Example:
      feint poison svm test.npz --only 7,1 --points 2 --out poisoned
    """
    from sklearn.svm import SVC

    from feint.cli.inputs import with_held_out
    from feint.files.spec import ModelSpec

    checks.positive("--c", penalty)
    spec, seed = session.model(model) if model else ModelSpec(flat=True), session.options.seed
    paths = {"train": train, "validation": validation, "test": test}
    given = {name: session.labelled(path, spec, only) for name, path in paths.items() if path}
    sets = with_held_out(given, seed)
    estimator = spec.model if model else SVC(kernel=kernel, C=penalty)
    done = feint.poison.svm(estimator, **sets, points=points, steps=steps, seed=seed)
    return _finish(session, done)


@app.command()
@command(*DATA, "seed")
def teach(
    session: "Session",
    model: ModelName,
    train: Train,
    weights: Annotated[Any, read_by(numbers, "The weights to reach, as in 1,0,-1.")],
    intercept: Annotated[float | None, Option(help="The intercept. By default, any.")] = None,
    tradeoff: Annotated[
        float | None,
        Option(min=0, help="What a unit of change must gain. By default, go all the way."),
    ] = None,
    change: Literal["features", "responses", "both"] = "features",
    only: Only = None,
) -> Reply:
    """Find the least change to a training set that makes a linear model learn given weights.

    \b
    Example:
      feint poison teach linear.skops mail.csv --label spam --weights 1,0,-1 --out taught
    """
    spec, seed = session.model(model), session.options.seed
    x, y = session.labelled(train, spec, only)
    wanted = weights if isinstance(weights, list) else [weights]
    done = feint.poison.teach(
        spec.model, x, y, wanted, intercept=intercept, tradeoff=tradeoff, change=change, seed=seed
    )
    return _finish(session, done)


@app.command()
@command(*DATA, *RUN)
def collision(
    session: "Session",
    model: ModelName,
    targets: Annotated[Path, Option(help="The samples to have misclassified.")],
    bases: Annotated[Path, Option(help="The labelled samples to turn into poison.")],
    train: Annotated[Path | None, Option(help="A training set, to retrain a copy on.")] = None,
    test: Annotated[Path | None, Option(help="Samples to measure its accuracy on.")] = None,
    eps: Annotated[Any, read_by(number, "A Linf bound around each base, as in 16/255.")] = None,
    watermark: Annotated[float, Option(min=0, max=1, help="The target's opacity.")] = 0.0,
    retrain: Annotated[Literal["last", "all"], Option(help="The layers to retrain.")] = "last",
    layer: Annotated[str | None, Option(help="By default, the one before the last.")] = None,
    steps: Annotated[int, Option(min=1, help="The gradients per poison.")] = 100,
) -> Reply:
    """Make clean-label poison that has its targets' features. --limit counts targets and bases.

    \b
    Example:
      feint poison collision net.py:build --targets test.npz --bases train.npz \\
        --limit 2 --train train.npz --eps 16/255
    """
    threat = None if eps is None else feint.Linf(eps)
    spec = session.model(model)
    aims = session.data(targets, spec, no_labels=True)
    starts = session.data(bases, spec, seed=session.options.seed + 1)
    sets: dict[str, Any] = {}
    for name, path in (("train", train), ("test", test)):
        if path is not None:
            data = session.data(path, spec, limit=None)
            sets[name] = (data.x, data.y)
    done = feint.poison.feature_collision(
        spec.model,
        aims.x,
        starts.x,
        base_labels=starts.y,
        classes=session.classes(spec, starts),
        threat=threat,
        watermark=watermark,
        retrain=retrain,
        layer=layer,
        steps=steps,
        **sets,
        **session.options.keywords(),
    )
    return _finish(session, done)


def _finish(session: "Session", outcome: Any) -> Reply:
    from feint.files.data import write_poison

    return session.finish(outcome, partial(write_poison, x=outcome.x, y=outcome.y))
