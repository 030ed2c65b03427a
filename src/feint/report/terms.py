"""A run's threat in the field's terms."""

from typing import Any

from feint.report.saving import kind_of

_MEANINGS = {
    "evasion": "inputs are changed when the model is used",
    "poisoning": "the training data is changed",
    "integrity": "the attacker's own inputs get a wrong answer",
    "availability": "ordinary users' inputs get a wrong answer",
    "integrity and availability": "harmful inputs pass, and benign ones are blocked",
    "targeted": "the attacker picks the answer",
    "untargeted": "any wrong answer will do",
    "white box": "the attacker sees inside the model",
    "black box": "the attacker does not see inside the model",
}
_POISONING = {
    "poisoned SVM": ("availability", "untargeted"),
    "teaching": ("integrity", "targeted"),
    "feature collision": ("integrity", "targeted"),
}


def terms_of(run: Any) -> dict[str, str]:
    """Influence, violation, specificity and knowledge, each with what it means."""
    kind, inner = kind_of(run), getattr(run, "result", run)
    if kind in _POISONING:
        names = ["poisoning", *_POISONING[kind], "white box"]
    else:
        targeted = getattr(inner, "target", None) is not None or inner.settings.get("targeted")
        white = inner.settings.get("knowledge") == "white box" or inner.cost.gradients > 0
        outside = kind in ("transfer", "transfer matrix", "loss slice", "substitute")
        names = [
            "evasion",
            "integrity and availability"
            if "harmful" in getattr(inner, "details", ())
            else "integrity",
            "targeted" if targeted else "untargeted",
            "white box" if (white or kind == "drive-by") and not outside else "black box",
        ]
    return {name: _MEANINGS[name] for name in names}
