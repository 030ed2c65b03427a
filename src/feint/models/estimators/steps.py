"""Follows a table's columns through a pipeline's preprocessing.

The steps known here are all affine in each number, and look each category up.
"""

from typing import Any, NamedTuple

import numpy as np

from feint.models.estimators.names import known_as

_SCALERS = ("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler")
_ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")
_MIXERS = ("PCA", "IncrementalPCA", "TruncatedSVD", "GaussianRandomProjection")
_SELECTORS = ("VarianceThreshold", "SelectKBest", "SelectPercentile", "SelectFromModel", "RFE")
_FILLERS = ("KNNImputer", "IterativeImputer")


class _Feature(NamedTuple):
    """The columns of x that a feature depends on, and whether it is one of them unchanged."""

    sources: frozenset[int]
    copy: bool = False


class Flow:
    """What the steps do with each column.

    Attributes:
        encoded: The columns that are taken for categories, each with the values that are
            accepted, or `None` if any is.
        categories: The values that an encoder was fitted on, by column.
        filled: The columns whose missing values are filled in from other columns.
        unknown: The names of the steps that could do anything.
        mixes: Whether some feature is a mixture of columns, as after PCA.
    """

    def __init__(self, steps: list[Any], names: list[Any], categorical: list[int]) -> None:
        self.encoded: dict[int, Any] = {}
        self.categories: dict[int, Any] = {}
        self.filled: set[int] = set()
        self.unknown: list[str] = []
        self.mixes = False
        features = [_Feature(frozenset([place]), copy=True) for place in range(len(names))]
        fitted = getattr(steps[0], "feature_names_in_", ()) if steps else ()
        if set(fitted) & set(names):  # A column transformer picks by name, in any order.
            by_name = dict(zip(names, features, strict=True))
            features = [by_name.get(name, _Feature(frozenset())) for name in fitted]
        features = self._chain(steps, features)
        for place in categorical:
            self._encode(features[place] if place < len(features) else _blend(features), None)

    def _chain(self, steps: list[Any], features: list[_Feature]) -> list[_Feature]:
        for step in steps:
            features = self._through(step, features)
        return features

    def _through(self, step: Any, features: list[_Feature]) -> list[_Feature]:
        name = known_as(step)
        if step is None or isinstance(step, str):
            return [] if step == "drop" else features
        if name == "Pipeline":
            return self._chain([part for _, part in step.steps], features)
        if name == "FunctionTransformer" and step.func is None:
            return features
        if len(features) != getattr(step, "n_features_in_", len(features)):
            features = [_blend(features)] * step.n_features_in_
        if name == "ColumnTransformer":
            return self._side_by_side(step, features)
        if name in _SCALERS and not getattr(step, "clip", False):
            return [feature._replace(copy=False) for feature in features]
        if name in _SELECTORS:
            return [features[place] for place in step.get_support(indices=True)]
        if name in ("SimpleImputer", *_FILLERS):
            return self._imputed(step, features)
        if name in _ENCODERS:
            strict = getattr(step, "handle_unknown", "") == "error"
            for feature, categories in zip(features, step.categories_, strict=True):
                self._encode(feature, list(categories) if strict else None)
                if feature.copy:
                    self.categories[min(feature.sources)] = list(categories)
        elif name in _MIXERS:
            self.mixes = True
        else:
            self.unknown.append(type(step).__name__)
            return [_blend(features)]
        return [_blend(features)] * len(step.get_feature_names_out())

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
            weighted = name in (step.transformer_weights or ())
            outputs += [feature._replace(copy=feature.copy and not weighted) for feature in made]
        return outputs

    def _imputed(self, step: Any, features: list[_Feature]) -> list[_Feature]:
        import pandas as pd

        if not pd.isna(step.missing_values):  # A stand-in such as -1 is a jump in the middle.
            for feature in features:
                self._encode(feature, None)
        if known_as(step) in _FILLERS:
            self.filled |= _blend(features).sources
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


def _blend(features: list[_Feature]) -> _Feature:
    return _Feature(frozenset().union(*{feature.sources for feature in features}))
