"""The public calls."""

import os
from collections.abc import Sequence
from typing import Any

from feint.core import checks
from feint.core.call import synchronized
from feint.core.options import EVERY, Options
from feint.evaluation import jobs
from feint.evaluation.effort import EFFORTS
from feint.evaluation.run import Run
from feint.evaluation.widening import widened
from feint.files.datasets import is_dataset, read_dataset
from feint.models.connect import recognise
from feint.report.report import Report
from feint.search.result import Result
from feint.search.search import Attack
from feint.threats.space import Threat


@synchronized
def evaluate(
    model: Any,
    x: Any,
    y: Any = None,
    threat: Threat | None = None,
    *,
    effort: str = "standard",
    also: Attack | Sequence[Attack] = (),
    harmful: Any = None,
    **options: Any,
) -> Report:
    """Measures a classifier's accuracy under the strongest attack that Feint can make.

    Args:
        model: A `torch.nn.Module`, a fitted scikit-learn, XGBoost or LightGBM classifier or
            pipeline, a model file's path, or a function from a batch to scores or labels.
        x: A data frame, a sparse matrix, or a tensor or array with one sample, of any shape, per
            row. Or a PyTorch dataset or loader, which brings its own labels.
        y: The labels: flat, a column or one-hot. `None` takes the model's predictions.
        threat: What the attacker may do, such as `feint.Linf(8 / 255)`.
        effort: `"quick"`, `"standard"` or `"thorough"`.
        also: More attacks. A sample survives only if it survives all of them.
        harmful: The labels that the model exists to stop, such as `"spam"`. The report then tells
            harmful samples that pass from benign ones that are blocked.
        **options: Any of `feint.core.options.Options`.

    >>> import torch, feint
    >>> x, y = torch.tensor([[0.9, 0.1], [0.6, 0.4]]), [0, 0]
    >>> report = feint.evaluate(torch.nn.Identity(), 2 * x, y, feint.Linf(0.3, domain=(0, 2)))
    >>> report.clean_accuracy, report.robust_accuracy
    (1.0, 0.5)
    """
    checks.one_of("effort", effort, EFFORTS)
    run = _run(model, x, y, threat, options)
    more = also if isinstance(also, Sequence) else [also]
    result = run.complete(jobs.default_search(run.space.threat, effort, more, harmful))
    return Report(result.annotated(effort=effort))


@synchronized
def attack(
    model: Any, x: Any, y: Any, threat: Threat, method: Attack | None = None, **options: Any
) -> Result:
    """Looks for an adversarial example of each sample.

    Without a `method` it runs what `evaluate` would. The arguments are as there.

    >>> import torch, feint
    >>> x, threat = torch.tensor([[1.5, 1.0]]), feint.Linf(0.5, domain=(0, 2))
    >>> feint.attack(torch.nn.Identity(), x, [0], threat, feint.attacks.FGSM()).adversarial
    tensor([[1.0000, 1.5000]])
    """
    run = _run(model, x, y, threat, options)
    if method is None:
        return run.complete(jobs.default_search(threat, "standard"))
    result = run.complete(jobs.named_attack(method, threat))
    jobs.warn_if_without_gradient(result.findings)
    return result


@synchronized
def verify(model: Any, x: Any, examples: Any, y: Any, threat: Threat, **options: Any) -> Result:
    """Judges examples from anywhere, one for each sample of `x`.

    An example that oversteps the threat by float noise is rounded inwards first. One that
    oversteps it by more is no success.

    >>> import torch, feint
    >>> x, examples = torch.tensor([[1.5, 1.0]] * 2), torch.tensor([[1.1, 1.4], [0.5, 1.4]])
    >>> feint.verify(torch.nn.Identity(), x, examples, [0, 0], feint.Linf(0.5, domain=None)).success
    array([ True, False])
    """
    run = _run(model, x, y, threat, options | {"checkpoint": None, "ray": None})
    return run.complete(jobs.verification(run.space, examples))


def _run(model: Any, x: Any, y: Any, threat: Any, given: dict[str, Any]) -> Run:
    options, findings = Options.of(given, EVERY), []
    if threat is None and isinstance(y, Threat):
        y, threat = None, y
    if isinstance(model, str | os.PathLike):
        from feint.files.models import open_model

        opened = open_model(model, trust=options.trust)
        model, findings = opened.model, opened.findings
    if is_dataset(x):
        x, y = read_dataset(x, y, options.seed)
    model = recognise(model)
    x, threat = widened(model, x, threat)
    return Run(model, x, y, threat, options, findings)
