"""Other libraries' names for our losses and fields. They are never accepted, only pointed to ours."""

import re

# From torch, Keras, optax, scikit-learn, SciPy, Caffe, XGBoost and LightGBM. Case, punctuation, a module's
# path and an ending such as "Loss" are dropped first, so `torch.nn.MSELoss` needs no entry.
_NAMES = {
    "`mse`": "mean_squared_error squared_error squared l2 regression regression_l2 reg:squarederror",
    "`rmse`": "root_mean_squared_error l2_root",
    "`mae`": "l1 mean_absolute_error absolute_error regression_l1 reg:absoluteerror",
    "`quantile`": "pinball mean_pinball reg:quantileerror",
    "`mape`": "mean_absolute_percentage_error",
    "`msle`": "mean_squared_log_error mean_squared_logarithmic_error squared_log_error reg:squaredlogerror",
    "the square root of `msle`": "rmsle root_mean_squared_log_error",
    "`huber`, or the smooth `log_cosh`": "pseudo_huber reg:pseudohubererror mphe",
    "`poisson`": "poisson_nll mean_poisson_deviance count:poisson poisson-nloglik",
    "`gamma`": "mean_gamma_deviance reg:gamma gamma-deviance",
    "`tweedie`": "mean_tweedie_deviance reg:tweedie",
    "`cross_entropy`": "ce categorical_crossentropy sparse_categorical_crossentropy softmax_cross_entropy "
    "softmax_cross_entropy_with_logits sparse_softmax_cross_entropy_with_logits linear_cross_entropy "
    "softmax_cross_entropy_with_integer_labels multi:softprob multi:softmax mlogloss multiclass "
    "multi_logloss",
    "`cross_entropy`, which takes log-probabilities as `logits`": "nll",
    "`binary_cross_entropy`": "bce bce_with_logits binary_cross_entropy_with_logits multi_label_soft_margin "
    "sigmoid_binary_cross_entropy sigmoid_cross_entropy_with_logits binary:logistic reg:logistic binary "
    "binary_logloss xentropy",
    "`binary_cross_entropy` for one probability an example, and `cross_entropy` for one a class": "log",
    "`logistic`": "soft_margin",
    "`kl_divergence`": "kl kld kl_div kullback_leibler kullback_leibler_divergence rel_entr",
    "`js_divergence`": "jensenshannon jsd",
    "`zero_one`": "error merror binary_error multi_error",
    "1 − `zero_one`": "accuracy",
    "`zero_one` with `elementwise`": "hamming",
    "`hinge`, or over classes `multiclass_hinge`": "hinge binary:hinge",
    "`hinge` with `squared`": "squared_hinge",
    "`hinge` with a `margin` of 0": "perceptron",
    "`multiclass_hinge` with the `variant` weston_watkins": "multi_margin",
    "`multiclass_hinge` with the `variant` crammer_singer": "categorical_hinge",
    "`focal`": "sigmoid_focal binary_focal_crossentropy",
    "`multiclass_focal`": "categorical_focal_crossentropy",
    "`cosine`": "cosine_embedding cosine_similarity cosine_distance",
    "`triplet`": "triplet_margin triplet_margin_with_distance",
    "`info_nce`": "ntxent clip multiple_negatives_ranking",
    "`distillation`": "kd knowledge_distillation",
    "`multi_quantile`": "mq quantile_score crps_quantile",
    "`crps`": "crps_ensemble continuous_ranked_probability",
    "`gaussian_crps`": "crps_normal crps_gaussian",
    "`smape`": "symmetric_mean_absolute_percentage_error",
    "`ppo`, with a recipe from docs/coming-from.md": "grpo dapo dr_grpo bnpo clip_ppo policy_gradient "
    "liger_fused_linear_grpo",
    "`topk_distillation`": "topk_kd top_k_kl sparse_distillation",
    "`cross_entropy` with `z_loss`": "z",
    "`listnet`": "list_net",
    "`lambdarank`": "rank:ndcg lambdamart lambda",
    "1 − `ndcg_loss`": "ndcg retrieval_normalized_dcg",
    "`cox`": "survival:cox cox-nloglik coxph cox_ph_fitter phreg neg_partial_log_likelihood",
    "`tversky` with an `alpha` and a `beta` of 1": "jaccard iou",
    "`giou`": "generalized_box_iou generalized_iou",
    "a measure of a run, not a loss: see docs/evaluation.md": "auc roc_auc auroc ece calibration_error",
    "`softmax_loss`": "softmax_with",
    "`l1_penalty`": "lasso",
    "`l2_penalty`": "ridge weight_decay",
}

_OUTPUTS = ("prediction", "logits", "probabilities", "left")
# Of these, a caller is pointed to the ones that the loss has.
FIELD_ALIASES = {
    **dict.fromkeys(("y_true", "y", "label", "labels", "targets"), ("target",)),
    **dict.fromkeys(("y_pred", "input", "inputs", "output", "pred", "preds", "scores"), _OUTPUTS),
    **dict.fromkeys(("y_proba", "y_prob", "probs"), ("probabilities",)),
    **dict.fromkeys(("weight", "weights"), ("class_weight", "sample_weight")),
    **dict.fromkeys(("ignore_label", "ignore_class"), ("ignore_index",)),
    **dict.fromkeys(("input1", "x1"), ("left",)),
    **dict.fromkeys(("input2", "x2"), ("right",)),
    **dict.fromkeys(("predicted_label", "predicted_labels", "predicted_classes"), ("predicted_class",)),
    **dict.fromkeys(("duration", "durations", "times"), ("time",)),
    **dict.fromkeys(("status", "event_observed", "events"), ("event",)),
    **dict.fromkeys(("per_token_logps", "logprobs"), ("log_probs",)),
    **dict.fromkeys(("old_per_token_logps", "old_logprobs"), ("old_log_probs",)),
    **dict.fromkeys(("ref_per_token_logps", "ref_log_probs"), ("reference_log_probs",)),
    "epsilon_low": ("clip_low",),
    "epsilon_high": ("clip_high",),
    "lse_square_scale": ("z_loss",),
    "pred_decision": ("prediction",),
    "log_probs": ("logits",),
    "from_logits": ("logits", "probabilities"),
    "log_input": ("log_prediction", "prediction"),
    "mask": ("sample_weight",),
    "loss_weight": ("scale",),
    "size_average": ("reduction",),
    "dim": ("axis",),
    "eps": ("epsilon",),
    "var": ("variance",),
    "alpha": ("quantile", "class_weight", "delta"),
    "legacy_version": ("legacy",),
    "X": ("features",),
    "bias": ("intercept",),
}


def plain(name: str) -> str:
    """What is left of a loss's name however a library spells it."""
    letters = re.sub(r"[^a-z0-9]", "", name.rpartition(".")[2].lower().removeprefix("neg_"))
    return re.sub(r"(?<=.)(score)?(loss)?(layer)?$", "", letters, count=1)


LOSS_ALIASES = {plain(name): ours for ours, names in _NAMES.items() for name in names.split()}
