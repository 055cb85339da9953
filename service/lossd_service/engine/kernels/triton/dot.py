"""A linear model with one output, its loss and its gradient, with one read of the features."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from ..formula import Arguments, Dot
from ..variant import Variant, is_output
from .translate import translate

_MODEL = ("features", "coefficients", "intercept")
_PER_WARP = 1024  # features in registers
_PROGRAMS = 4096


@triton.jit(do_not_specialize=["rows"])
def _dot(
    features,
    coefficients,
    intercept,
    others,
    partial,
    rows,
    width,
    LOSS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Each program leaves its share of the two gradients and of the sum in a row of `partial`."""
    columns = tl.arange(0, WIDTH)
    weights, bias = tl.load(coefficients + columns, columns < width, 0.0), tl.load(intercept)
    gradient = tl.zeros((ROWS, WIDTH), weights.dtype)
    slopes, total = tl.zeros((ROWS,), tl.float64), tl.zeros((ROWS,), tl.float64)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        at = start + tl.arange(0, ROWS)
        inside = (at < rows)[:, None] & (columns < width)[None, :]
        x = tl.load(features + at.to(tl.int64)[:, None] * width + columns[None, :], inside, 0.0)
        term, slope = LOSS(tl.sum(x * weights[None, :], 1) + bias, others, at, at < rows)
        slope = tl.where(at < rows, slope, 0.0)
        gradient += x * slope[:, None]
        slopes += slope
        total += tl.where(at < rows, term, 0.0)
    own = partial + tl.program_id(0) * (width + 2)
    tl.store(own + columns, tl.sum(gradient, 0), columns < width)
    tl.store(own + width, tl.sum(slopes, 0))
    tl.store(own + width + 1, tl.sum(total, 0))


class FusedDot:
    """Every thread that holds part of a row works out that row's loss, so a row gets few warps."""

    def __init__(self, variant: Variant) -> None:
        assert isinstance(variant.formula, Dot)
        others = [it for it in variant.arguments if it[0] not in _MODEL and not is_output(it[0])]
        self._names = [name for name, *_ in others]
        self._loss = translate(variant.formula.formula, others)

    def __call__(self, arguments: Arguments) -> None:
        rows, width = arguments["features"].shape
        padded = triton.next_power_of_2(width)
        step = min(max(_PER_WARP // padded, 1), 128)
        programs = min(_PROGRAMS, triton.cdiv(rows, step))
        partial = arguments["features"].new_empty((programs, width + 2), dtype=torch.float64)
        _dot[(programs,)](
            *(arguments[name] for name in _MODEL),
            tuple(arguments[name] for name in self._names),
            partial,
            rows,
            width,
            LOSS=self._loss,
            ROWS=step,
            WIDTH=padded,
            num_warps=triton.cdiv(padded, _PER_WARP),
        )
        sums = partial.sum(0)
        arguments["gradients.coefficients"].copy_(sums[:width])
        arguments["gradients.intercept"].copy_(sums[width])
        arguments["sum"].copy_(sums[width + 1])
