"""Each loss's terms by another library, or by its plain formula, in float64 and fit for autograd."""

import math

import torch
import torch.nn.functional as F

NONE = {"reduction": "none"}


def _log(logits, probabilities, epsilon=0.0):
    log = probabilities.log() if logits is None else logits.log_softmax(-1)
    return log.clamp(min=math.log(epsilon)) if epsilon else log


def _mean(prediction, log_prediction):
    return log_prediction.exp() if prediction is None else prediction


def _pick(rows, labels):
    return rows[torch.arange(len(rows)), labels]


def mse(prediction, target):
    return F.mse_loss(prediction, target, **NONE)


def mae(prediction, target):
    return F.l1_loss(prediction, target, **NONE)


def entropy(logits=None, probabilities=None):
    return (
        torch.distributions.Categorical(probabilities, logits).entropy()
        if probabilities is None
        else torch.special.entr(probabilities).sum(-1)
    )


def kl_divergence(target, logits=None, probabilities=None, epsilon=0.0):
    return (target * (_log(None, target, epsilon) - _log(logits, probabilities, epsilon))).sum(-1)


def cross_entropy(
    target,
    logits=None,
    probabilities=None,
    class_weight=None,
    label_smoothing=0.0,
    epsilon=0.0,
    logit_scale=1.0,
    softcap=None,
):
    if logits is not None:
        logits = softcap * torch.tanh(logits * logit_scale / softcap) if softcap else logits * logit_scale
        if not epsilon:
            return F.cross_entropy(logits, target, class_weight, label_smoothing=label_smoothing, **NONE)
    log = _log(logits, probabilities, epsilon)
    classes = log.shape[-1]
    soft = target if target.is_floating_point() else F.one_hot(target, classes).double()
    soft = soft * (1 - label_smoothing) + label_smoothing / classes
    return -(soft * log * (1 if class_weight is None else class_weight)).sum(-1)


def binary_cross_entropy(target, logits=None, probabilities=None, pos_weight=None, epsilon=0.0):
    if logits is not None and not epsilon:
        return F.binary_cross_entropy_with_logits(logits, target, pos_weight=pos_weight, **NONE)
    q, k = probabilities if logits is None else logits.sigmoid(), 1 if pos_weight is None else pos_weight
    return -(k * target * q.clamp(min=epsilon).log() + (1 - target) * (1 - q).clamp(min=epsilon).log())


def zero_one(target, prediction=None, logits=None, probabilities=None, predicted_class=None):
    if predicted_class is not None:
        return (predicted_class != target).double()
    target = target.argmax(-1) if target.dim() == 2 else target
    scores = (
        probabilities - 0.5 if probabilities is not None else logits if prediction is None else prediction
    )
    return (scores.argmax(-1) != target if scores.dim() == 2 else (scores > 0) != (target == 1)).double()


def hinge(prediction, target, margin=1.0, squared=False):
    return (margin - target * prediction).relu() ** (1 + squared)


def logistic(logits, target):
    return F.soft_margin_loss(logits, target, **NONE)


def exponential(prediction, target):
    return torch.exp(-target * prediction)


def l1_penalty(coefficients):
    return coefficients.abs()


def l2_penalty(coefficients):
    return coefficients**2 / 2


def euclidean(prediction, target):
    return mse(prediction, target).sum(-1) / 2


def contrastive(left, right, target, margin=1.0, legacy=False):
    d = (left - right).norm(dim=-1)
    apart = (margin - d**2).relu() if legacy else (margin - d).relu() ** 2
    return (target * d**2 + (1 - target) * apart) / 2


def multiclass_hinge(prediction, target, variant, margin=1.0, squared=False):
    hot = F.one_hot(target, prediction.shape[-1])
    if variant == "weston_watkins":
        return F.multi_margin_loss(prediction, target, 1 + squared, margin, **NONE)
    if variant == "one_vs_all":
        return hinge(prediction, 2 * hot - 1, margin, squared).sum(-1)
    return hinge(_pick(prediction, target) - (prediction - 1e9 * hot).amax(-1), 1, margin, squared)


def infogain(logits, target, matrix):
    return -(matrix[target] * logits.log_softmax(-1)).sum(-1)


def multinomial_logistic(probabilities, target, epsilon=1e-20):
    return F.nll_loss(_log(None, probabilities, epsilon), target, **NONE)


def huber(prediction, target, delta=1.0):
    return F.huber_loss(prediction, target, delta=delta, **NONE)


def smooth_l1(prediction, target, beta=1.0):
    return F.smooth_l1_loss(prediction, target, beta=beta, **NONE)


def log_cosh(prediction, target):
    return (prediction - target).cosh().log()


def quantile(prediction, target, quantile=0.5):
    return torch.maximum(quantile * (target - prediction), (quantile - 1) * (target - prediction))


def mape(prediction, target):
    return ((prediction - target) / target).abs()


def msle(prediction, target):
    return (prediction.log1p() - target.log1p()) ** 2


def poisson(target, prediction=None, log_prediction=None):
    p = _mean(prediction, log_prediction)
    return 2 * (torch.xlogy(target, target / p) - target + p)


def gamma(target, prediction=None, log_prediction=None):
    p = _mean(prediction, log_prediction)
    return 2 * ((p / target).log() + target / p - 1)


def tweedie(target, prediction=None, log_prediction=None, power=1.5):
    p, a, b = _mean(prediction, log_prediction), 1 - power, 2 - power
    return 2 * (target.relu() ** b / (a * b) - target * p**a / a + p**b / b)


def gaussian_nll(prediction, variance, target):
    return F.gaussian_nll_loss(prediction, target, variance, full=True, eps=0, **NONE)


def focal(logits, target, gamma=2.0, alpha=None):
    q = logits.sigmoid()
    terms = binary_cross_entropy(target, logits) * (1 - (q * target + (1 - q) * (1 - target))) ** gamma
    return terms if alpha is None else (alpha * target + (1 - alpha) * (1 - target)) * terms


def multiclass_focal(logits, target, class_weight=None, gamma=2.0):
    return (1 - _pick(logits.softmax(-1), target)) ** gamma * cross_entropy(
        target, logits, None, class_weight
    )


def _as_rows(target, q):
    return target if target.is_floating_point() else F.one_hot(target, q.shape[-1]).to(q.dtype)


def brier(probabilities, target):
    terms = mse(probabilities, _as_rows(target, probabilities))
    return terms if terms.dim() == 1 else terms.sum(-1)


def dice(target, logits=None, probabilities=None, smooth=1.0):
    if (probabilities if logits is None else logits).dim() == 2:
        q, t = (probabilities if logits is None else logits.sigmoid())[..., None], target[..., None]
    else:
        q = probabilities if logits is None else logits.softmax(-1)
        t = _as_rows(target, q)
    return (1 - (2 * (q * t).sum(1) + smooth) / (q.sum(1) + t.sum(1) + smooth)).mean(-1)


def cosine(prediction, target):
    return 1 - F.cosine_similarity(prediction, target, dim=-1)


def triplet(anchor, positive, negative, margin=1.0):
    return F.triplet_margin_loss(anchor, positive, negative, margin, eps=0, **NONE)


def margin_ranking(left, right, target, margin=0.0):
    return F.margin_ranking_loss(left, right, target, margin, **NONE)


def info_nce(left, right, temperature=0.07, symmetric=False):
    scores, own = F.normalize(left) @ F.normalize(right).T / temperature, torch.arange(len(left))
    forth, back = F.cross_entropy(scores, own, **NONE), F.cross_entropy(scores.T, own, **NONE)
    return (forth + back) / 2 if symmetric else forth


def js_divergence(target, logits=None, probabilities=None):
    q = probabilities if logits is None else logits.softmax(-1)
    middle = (q + target) / 2
    return (q * (q / middle).log() + target * (target / middle).log()).sum(-1) / 2


def distillation(logits, teacher_logits, temperature=1.0):
    student, teacher = ((rows / temperature).log_softmax(-1) for rows in (logits, teacher_logits))
    return temperature**2 * F.kl_div(student, teacher, log_target=True, **NONE).sum(-1)


def dpo(chosen, rejected, reference_chosen, reference_rejected, beta=0.1):
    return -F.logsigmoid(beta * (chosen - rejected - reference_chosen + reference_rejected))


def ctc(logits, target, input_lengths, target_lengths, blank=0):
    log = logits.log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(log, target, input_lengths, target_lengths, blank, **NONE)


rmse, sigmoid_cross_entropy, softmax_loss = mse, binary_cross_entropy, cross_entropy
