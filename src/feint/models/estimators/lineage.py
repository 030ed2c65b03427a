"""Follows a table's columns through a pipeline's preprocessing.

The steps known here are all affine in each number, and look each category up.
"""

from typing import Any, NamedTuple

import numpy as np

from feint.models.estimators.ensembles import TreeEnsemble
from feint.models.estimators.libraries import Unsupported, check_parameters, known_as

_SCALERS = ("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler")
_ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")
_MIXERS = ("PCA", "IncrementalPCA", "TruncatedSVD", "GaussianRandomProjection")
_SELECTORS = ("VarianceThreshold", "SelectKBest", "SelectPercentile", "SelectFromModel", "RFE")
_FILLERS = ("KNNImputer", "IterativeImputer")
_VECTORISERS = ("CountVectorizer", "TfidfVectorizer", "HashingVectorizer")
_MODELLED = (
    *(*_SCALERS, *_ENCODERS, *_MIXERS, *_SELECTORS, *_FILLERS),
    *("SimpleImputer", "Pipeline", "ColumnTransformer", "FunctionTransformer"),
)


class _Feature(NamedTuple):
    """The columns of x that a feature depends on, and whether it is one of them unchanged.

    `constants` adds up the magnitudes of all that was added on the way, in the feature's units.
    They are rounded too, even where they cancel.
    """

    sources: frozenset[int]
    copy: bool = False
    constants: float = 0.0


class ColumnLineage:
    """What the steps do with each column.

    Attributes:
        encoded: The columns that are taken for categories, each with the values that are
            accepted, or `None` if any is.
        categories: The values that an encoder or the classifier was fitted on, by column.
        filled: The columns whose missing values are filled in from other columns.
        text: The columns that are read as free text.
        unknown: The steps and settings that could do anything, each in a few words.
        features: What reaches the classifier. Its length is right only if nothing is `unknown`.
        mixes: Whether some feature is a mixture of columns, as after PCA.
    """

    def __init__(self, steps: list[Any], names: list[Any], trees: TreeEnsemble | None) -> None:
        """`trees` follow the steps, and may split some features as categories."""
        self.encoded: dict[int, Any] = {}
        self.categories: dict[int, Any] = {}
        self.filled: set[int] = set()
        self.text: set[int] = set()
        self.unknown: list[str] = []
        self._mixed: set[int] = set()
        self.mixes = False
        features = [_Feature(frozenset([place]), copy=True) for place in range(len(names))]
        fitted = getattr(steps[0], "feature_names_in_", ()) if steps else ()
        if set(fitted) & set(names):  # A column transformer picks by name, in any order.
            by_name = dict(zip(names, features, strict=True))
            features = [by_name.get(name, _Feature(frozenset())) for name in fitted]
        self.features = features = self._chain(steps, features)
        if trees is None:
            return
        for place in trees.categorical:
            self._encode(features[place] if place < len(features) else _blend(features), None)
        for place, values in trees.categories.items():
            if place < len(features) and features[place].copy:
                self.categories[min(features[place].sources)] = values

    @property
    def used(self) -> frozenset[int]:
        """The columns that reach the classifier."""
        return _blend(self.features).sources

    def _chain(self, steps: list[Any], features: list[_Feature]) -> list[_Feature]:
        for step in steps:
            features = self._through(step, features)
        return features

    def _through(self, step: Any, features: list[_Feature]) -> list[_Feature]:
        name = known_as(step)
        if step is None or isinstance(step, str):
            return [] if step == "drop" else features
        try:
            if name in _MODELLED:
                check_parameters(step)
        except Unsupported as reason:
            self.unknown.append(str(reason))
        if name == "Pipeline":
            return self._chain([part for _, part in step.steps], features)
        if name == "FunctionTransformer" and step.func is None:
            return features
        if len(features) != getattr(step, "n_features_in_", len(features)):
            features = [_blend(features)] * step.n_features_in_
        if name == "ColumnTransformer":
            return self._side_by_side(step, features)
        if name in _SCALERS:
            return _scaled(step, features)
        if name in _SELECTORS:
            return [features[place] for place in step.get_support(indices=True)]
        if name in ("SimpleImputer", *_FILLERS):
            return self._imputed(step, features)
        if name in _MIXERS:
            return self._mixtures(step, features)
        if name in _ENCODERS:
            strict = getattr(step, "handle_unknown", "") == "error"
            for feature, categories in zip(features, step.categories_, strict=False):
                self._encode(feature, list(categories) if strict else None)
                if feature.copy:
                    self.categories[min(feature.sources)] = list(categories)
            return [_Feature(_blend(features).sources)] * len(step.get_feature_names_out())
        if any(kind.__name__ in _VECTORISERS for kind in type(step).__mro__):
            self.text |= _blend(features).sources
        self.unknown.append(f"the step {type(step).__name__}")
        return [_blend(features)]

    def _mixtures(self, step: Any, features: list[_Feature]) -> list[_Feature]:
        sources = _blend(features).sources
        if sources & self._mixed:  # Their factors could cancel, and so hide their rounding.
            self.unknown.append("two steps that mix the same columns")
        self.mixes = True
        self._mixed |= sources
        constants = np.array([feature.constants for feature in features])
        constants = np.abs(step.components_) @ (constants + np.abs(getattr(step, "mean_", 0)))
        if getattr(step, "whiten", False):
            deviations = np.sqrt(step.explained_variance_)
            constants /= deviations.clip(np.finfo(deviations.dtype).eps)
        return [_Feature(sources, constants=size) for size in constants.tolist()]

    def _side_by_side(self, step: Any, features: list[_Feature]) -> list[_Feature]:
        import pandas as pd

        places = pd.Series(range(len(features)), getattr(step, "feature_names_in_", None))
        outputs = []
        for name, part, chosen in step.transformers_:
            chosen = chosen if isinstance(chosen, slice) else np.atleast_1d(chosen).tolist()
            sample = [chosen.start, chosen.stop] if isinstance(chosen, slice) else chosen
            if not sample:
                continue
            picked = places.loc if any(isinstance(key, str) for key in sample) else places.iloc
            made = self._through(part, [features[place] for place in picked[chosen]])
            if (weight := (step.transformer_weights or {}).get(name)) is not None:
                factor = float(np.max(np.abs(weight)))
                made = [_Feature(one.sources, constants=factor * one.constants) for one in made]
            outputs += made
        return outputs

    def _imputed(self, step: Any, features: list[_Feature]) -> list[_Feature]:
        import pandas as pd

        if not pd.isna(step.missing_values):  # A stand-in such as -1 is a jump in the middle.
            for feature in features:
                self._encode(feature, None)
        if known_as(step) in _FILLERS:
            self.filled |= _blend(features).sources
            # A stand-in, or an encoder's NaN for an unknown category, is filled in too.
            if _blend(features).sources & self.encoded.keys():
                self.unknown.append("categories that are filled in from other columns")
        width = len(step.get_feature_names_out())
        flags = len(step.indicator_.features_) if step.add_indicator else 0
        if width - flags != len(features):
            return [_blend(features)] * width
        return features + [_Feature(frozenset())] * flags

    def _encode(self, feature: _Feature, accepted: list[Any] | None) -> None:
        if self.mixes and len(feature.sources) > 1:
            self.unknown.append("an encoder of mixed columns")
        for place in feature.sources:
            if self.encoded.get(place) is None:
                self.encoded[place] = accepted if feature.copy else None


def _scaled(step: Any, features: list[_Feature]) -> list[_Feature]:
    constants = np.array([feature.constants for feature in features])
    if known_as(step) == "MinMaxScaler":
        constants = constants * np.abs(step.scale_) + np.abs(step.min_)
    else:
        centre = getattr(step, "center_", None)
        if getattr(step, "with_mean", False):
            centre = step.mean_
        if centre is not None:
            constants = constants + np.abs(centre)
        if step.scale_ is not None:
            constants = constants / step.scale_
    pairs = zip(features, np.nan_to_num(constants).tolist(), strict=True)
    return [_Feature(feature.sources, constants=size) for feature, size in pairs]


def _blend(features: list[_Feature]) -> _Feature:
    sources = frozenset[int]().union(*{feature.sources for feature in features})
    return _Feature(sources, constants=max((one.constants for one in features), default=0.0))
