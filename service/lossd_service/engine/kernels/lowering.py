"""What Inductor is told, so that it makes quick code from plain definitions.

On a CPU it calls a library for each vector's exponential or logarithm, which costs more than all
the rest of a loss. Written out as arithmetic they stay in registers, within two units in the last place.
"""

import importlib
import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

aten = torch.ops.aten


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
    """e^x = 2^n·e^r, with |r| ≤ ½ ln 2. Results at the very bottom of the type's range become 0."""
    if x.dim() == 0:
        return NotImplemented
    form = _FORMATS[x.dtype]
    low, high = (1 - form.bias) * math.log(2), (form.bias + 2) * math.log(2)
    # Adding this rounds to a whole number, and leaves the exponent field of 2^(n-1) in the lowest bits.
    shift = 1.5 * 2**form.mantissa + form.bias - 1
    shifted = x * (1 / math.log(2)) + shift
    n = shifted - shift
    r = x - n * _LN2_HEAD - n * _LN2_TAIL
    twice = _polynomial(r, [2 / math.factorial(k) for k in range(form.exp_degree + 1)])
    inside = twice * (shifted.view(form.bits) << form.mantissa).view(x.dtype)
    return torch.where(x < low, 0.0, torch.where(x > high, math.inf, inside))


def _normal_log(x: Tensor, offset: Tensor | float) -> Tensor:
    """log x + offset for a positive normal x = 2^n·m, with m between √½ and √2."""
    form = _FORMATS[x.dtype]
    root_half = int((form.bias - 2 + math.sqrt(2)) * 2**form.mantissa)
    n = (x.view(form.bits) - root_half) >> form.mantissa
    m = (x.view(form.bits) - (n << form.mantissa)).view(x.dtype)
    s = (m - 1) / (m + 1)
    series = _polynomial(s * s, [2 / (2 * k + 1) for k in range(form.log_degree + 1)])
    return (s * series + offset) + n.to(x.dtype) * math.log(2)


def _log_edges(x: Tensor, inside: Tensor) -> Tensor:
    outside = torch.where(x == 0, -math.inf, torch.where(x < 0, math.nan, x))
    return torch.where((x > 0) & (x < math.inf), inside, outside)


def _log(x: Tensor) -> Tensor:
    if x.dim() == 0:
        return NotImplemented
    tiny, lift = x < torch.finfo(x.dtype).tiny, _FORMATS[x.dtype].mantissa + 1
    lowered = torch.where(tiny, -lift * math.log(2), torch.zeros_like(x))
    return _log_edges(x, _normal_log(torch.where(tiny, x * 2.0**lift, x), lowered))


def _log1p(x: Tensor) -> Tensor:
    if x.dim() == 0:
        return NotImplemented
    whole = 1 + x
    return _log_edges(whole, _normal_log(whole, (x - (whole - 1)) / whole))  # what the rounding of 1 + x lost


def _expm1(x: Tensor) -> Tensor:
    """Inductor's own is exp(x) - 1, which loses a small x."""
    degree = _FORMATS[x.dtype].exp_degree
    series = x * _polynomial(x, [1 / math.factorial(k + 1) for k in range(degree + 1)])
    return torch.where(x.abs() < 0.35, series, x.exp() - 1)


def _tanh(x: Tensor) -> Tensor:
    decay = torch.expm1(-2 * x.abs())
    return torch.where(x < 0, decay, -decay) / (2 + decay)


def _nan_to_num(x: Tensor, nan: float | None = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    """Inductor's own is scalar code."""
    largest, result = torch.finfo(x.dtype).max, torch.where(x == x, x, nan or 0.0)
    for infinity, stand_in in (math.inf, posinf), (-math.inf, neginf):
        if stand_in != infinity:
            stand_in = math.copysign(largest, infinity) if stand_in is None else stand_in
            result = torch.where(x == infinity, stand_in, result)
    return result


def _sign(x: Tensor) -> Tensor:
    return torch.where(x > 0, 1.0, torch.where(x < 0, -1.0, torch.zeros_like(x)))


def hoist(graph: torch.fx.GraphModule) -> None:
    """Stores whatever gets broadcast. Inductor would work out a row's scalars anew for each vector."""
    importlib.import_module("torch._inductor.test_operators")  # defines `realize`
    realize = torch.ops._inductor_test.realize.default

    def store(user: Node, operand: Node) -> None:
        value = operand.meta.get("val")
        if operand.op != "call_function" or operand.target is realize or not isinstance(value, Tensor):
            return
        if value.dtype is torch.bool:  # a stored mask is read a byte at a time, so it is made again instead
            for source in operand.all_input_nodes:
                store(operand, source)
            return
        with graph.graph.inserting_before(user):
            stored = graph.graph.call_function(realize, (operand,))
        stored.meta = operand.meta
        user.replace_input_with(operand, stored)

    def shape(node: Node) -> str:
        return str(getattr(node.meta.get("val"), "shape", None))

    for node in list(graph.graph.nodes):
        if torch.Tag.pointwise in getattr(node.target, "tags", ()):
            for operand in node.all_input_nodes:
                if shape(operand) != shape(node):
                    store(node, operand)
    graph.recompile()


def store_early(graph: torch.fx.Graph) -> None:
    """Writes each output once it is known. A CPU loop takes in a reduction after a store, never before."""
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        source = node.args[1]
        assert isinstance(source, Node)
        if source.op == "call_function":
            source.append(node)


def load_integers_whole() -> None:
    """Inductor gives each load a count. With one, torch copies integers by halves, and the load stalls."""
    kernel = importlib.import_module("torch._inductor.codegen.cpp").CppVecKernel
    counted = kernel._get_vec_load_line

    def line(self: Any, var: str, index: Any, dtype: torch.dtype, load_mask: Any = None) -> str:
        text = counted(self, var, index, dtype, load_mask)
        is_whole = self.num_elems == self.tiling_factor and self.num_elems % self.vec_isa.nelements() == 0
        if is_whole and dtype in (torch.int32, torch.int64) and not load_mask:
            return re.sub(r", static_cast<int64_t>\(\d+\)\)$", ")", text)
        return text

    kernel._get_vec_load_line = line


# Applied while tracing, on every device.
SIMPLER: dict[Any, Any] = {
    aten.nan_to_num.default: _nan_to_num,
    aten.isnan.default: lambda x: x != x,
    aten.sign.default: _sign,
}
# Applied on a CPU by Inductor itself, so that the passes before it have a small graph to go through.
WRITTEN_OUT: dict[Any, Any] = {
    aten.exp.default: _exp,
    aten.expm1.default: _expm1,
    aten.log.default: _log,
    aten.log1p.default: _log1p,
    aten.tanh.default: _tanh,
}
SETTINGS = {
    "compile_threads": 1,  # for a GPU it would start a process on every core, each importing torch
    "realize_reads_threshold": 16,  # to work a cheap value out again costs less than to store it
    "realize_acc_reads_threshold": 32,
    "post_grad_custom_post_pass": store_early,
    "cpp.threads": 1,
    "cpp.enable_floating_point_contract_flag": "fast",
    "cpp.vec_isa_ok": True,  # a compiler that lacks the processor's vectors fails the build, without a trial
}
