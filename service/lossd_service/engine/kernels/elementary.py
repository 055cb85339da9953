"""exp, log and their kin as plain arithmetic, within a few units in the last place.

On a CPU, Inductor calls a library for each vector's exponential or logarithm, which costs more than all
the rest of a loss. Written out, they stay in registers.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Format(NamedTuple):
    bits: torch.dtype
    mantissa: int
    bias: int
    exp_degree: int
    log_degree: int


_FORMATS = {
    torch.float32: _Format(torch.int32, 23, 127, 7, 4),
    torch.float64: _Format(torch.int64, 52, 1023, 13, 10),
}
# ln 2 in two parts, the first so short that its multiples are exact.
_LN2_HEAD, _LN2_TAIL = 355 / 512, -2.1219444005469058277e-4


def _polynomial(x: Tensor, coefficients: list[Any]) -> Tensor:
    """By Estrin's scheme: Horner's would be one long chain, in which each step waits for the last."""
    pairs = [low + high * x for low, high in zip(coefficients[::2], coefficients[1::2], strict=False)]
    pairs += coefficients[2 * len(pairs) :]
    return pairs[0] if len(pairs) == 1 else _polynomial(x * x, pairs)


def _exp(x: Tensor) -> Tensor:
    """e^x = 2^n·e^r, with |r| ≤ ½ ln 2. 2^n comes in two halves, so that a subnormal result is right."""
    form = _FORMATS[x.dtype]
    low, high = -(form.bias + form.mantissa + 1) * math.log(2), (form.bias + 2) * math.log(2)
    # Adding this rounds to a whole number, and leaves the sum of the halves' exponents in the lowest bits.
    shift = 1.5 * 2**form.mantissa + 2 * form.bias
    shifted = x * (1 / math.log(2)) + shift
    n, exponents = shifted - shift, shifted.view(form.bits)
    r = x - n * _LN2_HEAD - n * _LN2_TAIL
    inside = _polynomial(r, [1 / math.factorial(k) for k in range(form.exp_degree + 1)])
    for half in (first := exponents >> 1), exponents - first:
        inside = inside * (half << form.mantissa).view(x.dtype)
    return torch.where(x < low, 0.0, torch.where(x > high, math.inf, inside))


def _normal_log(x: Tensor, offset: Tensor | float) -> Tensor:
    """log x + offset for a positive normal x = 2^n·m, with m between √½ and √2."""
    form = _FORMATS[x.dtype]
    root_half = int((form.bias - 2 + math.sqrt(2)) * 2**form.mantissa)
    n = (x.view(form.bits) - root_half) >> form.mantissa
    m = (x.view(form.bits) - (n << form.mantissa)).view(x.dtype)
    s = (m - 1) / (m + 1)
    series = _polynomial(s * s, [2 / (2 * k + 1) for k in range(form.log_degree + 1)])
    # AVX2 cannot convert an int64, so n goes into the lowest bits of a number that is then taken away.
    large = 1.5 * 2**form.mantissa
    whole = (n + ((2 * (form.bias + form.mantissa) + 1) << (form.mantissa - 1))).view(x.dtype) - large
    return (s * series + offset) + whole * math.log(2)


def _log_edges(x: Tensor, inside: Tensor) -> Tensor:
    outside = torch.where(x == 0, -math.inf, torch.where(x < 0, math.nan, x))
    return torch.where(x > 0, torch.where(x < math.inf, inside, outside), outside)


def _log(x: Tensor) -> Tensor:
    tiny, lift = x < torch.finfo(x.dtype).tiny, _FORMATS[x.dtype].mantissa + 1
    lowered = torch.where(tiny, -lift * math.log(2), torch.zeros_like(x))
    return _log_edges(x, _normal_log(torch.where(tiny, x * 2.0**lift, x), lowered))


def _log1p(x: Tensor) -> Tensor:
    whole = 1 + x
    return _log_edges(whole, _normal_log(whole, (x - (whole - 1)) / whole))  # what the rounding of 1 + x lost


def _expm1(x: Tensor) -> Tensor:
    """Inductor's own is exp(x) - 1, which loses a small x."""
    degree = _FORMATS[x.dtype].exp_degree
    series = x * _polynomial(x, [1 / math.factorial(k + 1) for k in range(degree + 1)])
    return torch.where(x * x < 0.125, series, _exp(x) - 1)


def _tanh(x: Tensor) -> Tensor:
    decay = _expm1(torch.where(x < 0, x, -x) * 2)
    return torch.where(x < 0, decay, -decay) / (2 + decay)


WRITTEN_OUT: dict[str, Callable[[Tensor], Tensor]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
}
