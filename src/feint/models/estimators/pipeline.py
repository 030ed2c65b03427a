"""Takes an estimator apart into its preprocessing and its classifier."""

import copy
from functools import cached_property
from typing import Any

import numpy as np

from feint.errors import InputError
from feint.models.estimators import boosters, ensembles
from feint.models.estimators.libraries import Unsupported, check_parameters, known_as, library_of
from feint.models.estimators.lineage import ColumnLineage
from feint.threats.tabular import frames
from feint.threats.tabular.columns import free_text_error
from feint.threats.tabular.origin import Origin
from feint.threats.tabular.table import Encoded, Table

_SEARCHES = ("GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV")
# The attribute in which each of these keeps the fitted model that answers for it.
_HOLDERS = {"FrozenEstimator": "estimator"} | dict.fromkeys(_SEARCHES, "best_estimator_")


def is_estimator(model: Any) -> bool:
    has_fit = callable(getattr(model, "fit", None))
    return (has_fit or callable(getattr(model, "predict", None))) and not callable(model)


def split_pipeline(model: Any) -> tuple[list[Any], Any]:
    """The transformers of any nested pipelines, in order, and what follows them, fitted or not."""
    if known_as(model) != "Pipeline":
        return [], model
    *steps, last = (step for _, step in model.steps)
    inner, core = split_pipeline(last)
    return [step for step in steps if step is not None and step != "passthrough"] + inner, core


class UnpackedPipeline:
    """A fitted classifier, with its pipelines, searches and frozen estimators taken off.

    Attributes:
        whole: What the user passed, whose `predict` is the judge.
        steps: The transformers that run before `core`, in order.
        classes: Its labels, if it says.
        refuted: Whether an audit has found that Feint's copy of it is wrong.
    """

    def __init__(self, model: Any) -> None:
        if known_as(model) == "Booster":
            model = boosters.BoosterClassifier(model)
        self.whole, self.refuted = model, False
        self.steps, self.core = split_pipeline(model)
        while attribute := _HOLDERS.get(name := known_as(self.core)):
            if not hasattr(self.core, attribute):
                raise InputError(f"The {name} has no fitted model. Call its fit, with refit=True.")
            steps, self.core = split_pipeline(getattr(self.core, attribute))
            self.steps += steps
        _check_classifier(model, self.core)
        classes = getattr(model, "classes_", None)
        self.classes = None if classes is None else np.array(np.asarray(classes).tolist())
        self._lineages: dict[tuple[Any, ...], ColumnLineage] = {}

    @property
    def library(self) -> str:
        """The package that the classifier's class comes from."""
        is_bare = isinstance(self.core, boosters.BoosterClassifier)
        return library_of(self.core.booster if is_bare else self.core)

    @property
    def reads_absent_as_zero(self) -> bool:
        """Whether a zero that a sparse matrix leaves out is known to mean a plain 0."""
        name = known_as(self.core)
        wraps_others = hasattr(self.core, "estimator") or hasattr(self.core, "estimators")
        is_plain = bool(name) and (name in ensembles.READERS or not wraps_others)
        return is_plain and self.library in ("sklearn", "lightgbm")

    def as_refuted(self) -> "UnpackedPipeline":
        pipeline = copy.copy(self)
        pipeline.refuted = True
        return pipeline

    def check_parameters(self) -> None:
        """Raises `Unsupported` for a setting that no proof allows for, outside the steps."""
        part = self.whole
        while part is not self.core:
            check_parameters(part)
            name = known_as(part)
            part = part.steps[-1][1] if name == "Pipeline" else getattr(part, _HOLDERS[name])
        check_parameters(self.core)

    @cached_property
    def ensemble(self) -> ensembles.TreeEnsemble | Unsupported | None:
        """The classifier's trees, or why they cannot be read, or `None` if it has none."""
        reader = (ensembles.READERS | boosters.READERS).get(known_as(self.core))
        try:
            return reader and reader(self.core)
        except Unsupported as reason:
            return reason

    def lineage(self, names: list[Any]) -> ColumnLineage:
        """Where each of x's columns goes. It is traced once, and callers must not change it."""
        if (key := tuple(names)) not in self._lineages:
            trees = self.ensemble if isinstance(self.ensemble, ensembles.TreeEnsemble) else None
            self._lineages[key] = ColumnLineage(self.steps, names, trees)
        return self._lineages[key]

    def categories(self, frame: Any) -> dict[int, list[Any]]:
        """The values that the model knows in each of a frame's columns of categories."""
        known = self.lineage(list(frame)).categories | self.named(frame)
        if self.goes_by_codes and isinstance(self.ensemble, ensembles.TreeEnsemble):
            # Without names, the trees' codes are the numbers in the column itself.
            for place, codes in self.ensemble.codes.items():
                if place < frame.shape[1] and frame.dtypes.iloc[place].kind in "fiu":
                    known.setdefault(place, codes)
        return known

    @property
    def goes_by_codes(self) -> bool:
        """Whether x goes straight to a booster, which turns the category dtype into codes."""
        return not self.steps and known_as(self.core) in boosters.READERS

    def named(self, frame: Any) -> dict[int, list[Any]]:
        """For such a booster, the categories that it keeps for each of a frame's columns."""
        return boosters.named_categories(self.core, frame) if self.goes_by_codes else {}

    def encoded(self, names: list[Any]) -> Encoded:
        return self.lineage(names).encoded

    def check_text(self, table: Table, origin: Origin | None) -> None:
        """Refuses to swap whole texts, unless the user has called them categories."""
        for place in sorted(self.lineage(list(table.frame)).text):
            column = table.columns[place]
            if column.moves != "frozen" and not (origin and column.name in origin.listed):
                raise free_text_error(column.name, "is read as free text")

    def check_columns(self, names: list[Any]) -> None:
        """LightGBM goes by position whatever the names are, so this is not left to the model."""
        first = (self.steps or [self.core])[0]
        fitted = getattr(first, "feature_names_in_", None)
        if fitted is None or known_as(first) == "ColumnTransformer" or not known_as(first):
            return
        ours, theirs = ([str(name).replace(" ", "_") for name in side] for side in (names, fitted))
        if ours == theirs or names == list(range(len(fitted))):
            return
        missing = [str(name) for name, key in zip(fitted, theirs, strict=True) if key not in ours]
        if missing:
            problem = f"x lacks the columns {frames.listing(missing)}"
        elif extra := [name for name, key in zip(names, ours, strict=True) if key not in theirs]:
            problem = f"x has the extra columns {frames.listing(extra)}"
        else:
            problem = "x has its columns in another order"
        raise InputError(f"{problem}. The model was fitted on {frames.listing(map(str, fitted))}.")


def _check_classifier(whole: Any, core: Any) -> None:
    from sklearn.base import BaseEstimator, is_classifier, is_regressor
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    name = type(core).__name__
    if isinstance(core, BaseEstimator):
        if is_regressor(core):
            raise InputError(f"{name} is a regressor, and Feint attacks classifiers only.")
        if known_as(core):
            try:
                check_is_fitted(core)
            except NotFittedError:
                raise InputError(f"The {name} is not fitted. Call its fit first.") from None
            if not is_classifier(core):
                raise InputError(f"{name} is not a classifier, and Feint attacks those only.")
    if not hasattr(whole, "predict"):
        raise InputError(f"{name} has no predict method, so it is not a classifier.")
    several = isinstance(getattr(core, "classes_", None), list) and np.ndim(core.classes_[0])
    if several:
        raise InputError(f"The {name} has several outputs; Feint needs one label per sample.")
