"""Models with a `predict` method: scikit-learn, XGBoost, LightGBM and whatever else has one."""

from feint.models.estimators.adapter import Estimator
from feint.models.estimators.pipeline import UnpackedPipeline, is_estimator

__all__ = ["Estimator", "UnpackedPipeline", "is_estimator"]
