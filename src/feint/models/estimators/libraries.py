"""Recognises the libraries' own classes and parameters, without importing any, and calls them."""

import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from feint.errors import InputError

_LIBRARIES = ("sklearn", "xgboost", "lightgbm", "feint")

# The parameters that Feint's copies allow for. Any other must be at its default, where a library
# keeps its old behaviour. Another value could change predictions in a way that no copy knows of.
# Each of these either acts only while fitting, or is read by the code that copies its class.
_SCIKIT_LEARN = """
    C Cs accept_sparse add_indicator aggressive_elimination algorithm alpha alphas average
    batch_size bootstrap break_ties cache_size categorical_features categories ccp_alpha
    check_inverse class_prior class_weight coef0 compute_inverse_components copy copy_X
    covariance_estimator criterion cv decision_function_shape degree drop dtype dual early_stopping
    encoded_missing_value eps epsilon error_score estimator eta0 factor feature_name_combiner
    feature_names_out feature_range fill_value fit_intercept fit_prior force_alpha gamma
    handle_unknown importance_getter imputation_order init initial_strategy interaction_cst
    intercept_scaling inv_kw_args inverse_func iterated_power k keep_empty_features kernel l1_ratio
    l1_ratios l2_regularization leaf_size learning_rate loss max_bins max_categories max_depth
    max_features max_iter max_leaf_nodes max_resources max_samples max_value memory metric
    min_frequency min_impurity_decrease min_resources min_samples_leaf min_samples_split min_value
    min_weight_fraction_leaf missing_values monotonic_cst multi_class n_candidates n_components
    n_estimators n_features_to_select n_iter n_iter_no_change n_jobs n_nearest_features n_neighbors
    n_oversamples norm norm_order nu oob_score p param_distributions param_grid penalty percentile
    positive power_iteration_normalizer power_t pre_dispatch prefit priors probability
    quantile_range random_state refit remainder resource return_train_score sample_posterior
    score_func scoring shrinkage shrinking shuffle skip_complete smooth solver sparse_output
    sparse_threshold splitter step steps store_covariance store_cv_results store_cv_values strategy
    subsample svd_solver target_type threshold tol transform_input transformer_weights transformers
    unit_variance unknown_value use_legacy_attributes validate validation_fraction verbose
    verbose_feature_names_out warm_start weights whiten with_centering with_mean with_scaling
    with_std
"""
_XGBOOST = """
    alpha base_score booster callbacks colsample_bylevel colsample_bynode colsample_bytree device
    disable_default_eval_metric early_stopping_rounds enable_categorical eta eval_metric
    feature_types feature_weights gamma grow_policy importance_type interaction_constraints lambda
    learning_rate max_bin max_cat_threshold max_cat_to_onehot max_delta_step max_depth max_leaves
    min_child_weight min_split_loss missing monotone_constraints multi_strategy n_estimators n_jobs
    normalize_type nthread num_class num_parallel_tree objective one_drop random_state rate_drop
    reg_alpha reg_lambda sample_type sampling_method scale_pos_weight seed silent skip_drop
    subsample tree_method updater use_label_encoder validate_parameters verbose verbosity
"""
_LIGHTGBM = """
    bagging_fraction bagging_freq bagging_seed bin_construct_sample_cnt boost_from_average boosting
    boosting_type cat_l2 cat_smooth categorical_feature class_weight colsample_bynode
    colsample_bytree data_random_seed data_sample_strategy deterministic device device_type
    drop_rate drop_seed early_stopping early_stopping_min_delta early_stopping_round
    early_stopping_rounds enable_bundle eta eval_metric extra_seed extra_trees feature_contri
    feature_fraction feature_fraction_bynode feature_fraction_seed feature_pre_filter
    first_metric_only force_col_wise force_row_wise importance_type interaction_constraints
    is_unbalance lambda_l1 lambda_l2 learning_rate linear_lambda linear_tree max_bin
    max_bin_by_feature max_cat_threshold max_cat_to_onehot max_delta_step max_depth max_drop
    max_leaves metric min_child_samples min_child_weight min_data min_data_in_bin min_data_in_leaf
    min_data_per_group min_gain_to_split min_split_gain min_sum_hessian_in_leaf monotone_constraints
    monotone_constraints_method monotone_penalty n_estimators n_jobs neg_bagging_fraction nthread
    num_boost_round num_class num_iterations num_leaves num_threads objective other_rate path_smooth
    pos_bagging_fraction random_seed random_state reg_alpha reg_lambda scale_pos_weight seed sigmoid
    silent skip_drop subsample subsample_for_bin subsample_freq top_rate uniform_drop use_missing
    use_quantized_grad verbose verbosity xgboost_dart_mode zero_as_missing
"""
_MODELLED = {
    "sklearn": frozenset(_SCIKIT_LEARN.split()),
    "xgboost": frozenset(_XGBOOST.split()),
    "lightgbm": frozenset(_LIGHTGBM.split()),
}


class Unsupported(Exception):
    """Names the part of a model that Feint's own copy would not reproduce."""


def library_of(part: Any) -> str:
    return type(part).__module__.partition(".")[0]


def known_as(part: Any) -> str:
    """The class's name if it is a library's own. A subclass or a patch could do anything."""
    kind = type(part)
    if library_of(part) not in _LIBRARIES:
        return ""
    if getattr(sys.modules.get(kind.__module__), kind.__name__, None) is not kind:
        return ""
    for name, value in getattr(part, "__dict__", {}).items():
        if callable(value) and inspect.getattr_static(kind, name, None) is not None:
            return ""
    return kind.__name__


def check_parameters(part: Any) -> None:
    """Raises `Unsupported` if a library's estimator has a setting that no copy allows for."""
    if not hasattr(part, "get_params"):  # A bare booster predicts from its trees alone.
        return
    declared = inspect.signature(type(part)).parameters
    for name, value in part.get_params(deep=False).items():
        default = declared[name].default if name in declared else None
        at_default = type(value) is type(default) and value == default
        if name not in _MODELLED[library_of(part)] and not at_default:
            raise Unsupported(f"the parameter {name} of {type(part).__name__}")


def guarded(call: Callable[[Any], Any], data: Any) -> Any:
    """The call's value. If the model or a step refuses the data, the error names a cure."""
    with warnings.catch_warnings():
        # The user has seen these once, and a search makes thousands of calls.
        warnings.filterwarnings("ignore", ".*(feature names|unknown categories)")
        try:
            return call(data)
        except (ValueError, KeyError, TypeError) as error:
            cure = ""
            if "categor" in str(error) or "convert" in str(error):
                cure = (
                    "Leave such rows out of x, and say which categories can exist with "
                    "`domain=feint.Columns.of(x, categorical=...)`."
                )
            raise InputError(f"The model refused its input: {error}.", cure=cure) from error


def dense(features: Any) -> np.ndarray:
    if hasattr(features, "to_numpy"):
        return features.to_numpy(float, na_value=np.nan)
    return np.asarray(features.toarray() if sparse.issparse(features) else features, float)
