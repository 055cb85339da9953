"""Hand-written kernels for what Inductor does badly. Only their own modules import Triton."""

import torch

from ..variant import Run, Variant

WIDE = 2048  # from this many classes on, a row is worth blocks of its own

_SOFTMAX_ARGUMENTS = {
    *("logits", "target", "sample_weight", "label_smoothing", "logit_scale", "softcap"),
    *("factor", "scale", "sum", "terms", "gradients.logits"),
}


def covers(variant: Variant) -> bool:
    formula, types = variant.formula, {name: dtype for name, dtype, _ in variant.arguments}
    # With smoothing, every class's weight matters; without, only the label's.
    allowed = _SOFTMAX_ARGUMENTS | (set() if "label_smoothing" in types else {"class_weight"})
    return (
        formula.loss in ("cross_entropy", "softmax_loss")
        and formula.dtype == "float32"
        and not formula.transposed
        and variant.width >= WIDE
        and types.keys() <= allowed
        and types["target"] is torch.int64
    )


def make(variant: Variant) -> Run:
    from .softmax import cross_entropy

    return cross_entropy
