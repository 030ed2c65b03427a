"""Models with a `predict` method: scikit-learn, XGBoost, LightGBM and whatever else has one."""

from feint.models.estimators.adapter import Estimator
from feint.models.estimators.parts import Parts, is_estimator

__all__ = ["Estimator", "Parts", "is_estimator"]
