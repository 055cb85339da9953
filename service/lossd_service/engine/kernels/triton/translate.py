"""An elementwise loss's torch definition as a Triton function, so that a fused kernel need not restate it."""

import hashlib
import linecache
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from torch._decomp import get_decompositions
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from ..formula import Formula
from ..lowering import SIMPLER, WRITTEN_OUT, aten

_NAN = "propagate_nan=tl.PropagateNan.ALL"
_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "logical_or": "|",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_TEMPLATES = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (_INFIX | _COMPARISONS).items()},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "exp", "log", "sqrt")},
    **dict.fromkeys(("_to_copy", "alias", "clone", "detach", "scalar_tensor"), "{0}"),
    **dict.fromkeys(("copy", "full_like"), "{1}"),
    **dict.fromkeys(("new_zeros", "zeros_like", "empty_like"), "tl.zeros_like({0})"),
    **dict.fromkeys(("new_ones", "ones_like"), "tl.zeros_like({0}) + 1"),
    "maximum": f"tl.maximum({{0}}, {{1}}, {_NAN})",
    "minimum": f"tl.minimum({{0}}, {{1}}, {_NAN})",
    "rsub": "{1} - {0}",
    "neg": "-{0}",
    "isposinf": "{0} == float('inf')",
    "isneginf": "{0} == -float('inf')",
    "reciprocal": "1 / {0}",
    "bitwise_not": "~{0}",
    "where": "tl.where({0}, {1}, {2})",
    "relu": "tl.where({0} < 0, 0.0, {0})",
    "sign": "({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)",
    "log1p": "tl.log(1 + {0}) + tl.where(tl.abs({0}) < 1, ({0} - ((1 + {0}) - 1)) / (1 + {0}), 0.0)",
}
# Operations that come apart into those above.
_SIMPLER: dict[Any, Any] = {
    **get_decompositions([aten.clamp, aten.clamp_min, aten.clamp_max, aten.nan_to_num, aten.sigmoid]),
    **{it: (SIMPLER | WRITTEN_OUT)[it] for it in (aten.isnan.default, aten.expm1.default, aten.tanh.default)},
}


def translate(formula: Formula, others: Sequence[tuple[str, torch.dtype, int]]) -> Any:
    """A function (output, pointers to `others`, rows, mask) -> (weighted terms, their derivatives).

    Raises NotImplementedError for a definition with an operation that is not in the table.
    """
    first = formula.form.first

    def function(output: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        terms, slopes = torch.empty_like(output, dtype=torch.float64), torch.empty_like(output)
        named = {name: tensor for (name, *_), tensor in zip(others, tensors, strict=True)}
        formula({first: output, **named, "terms": terms, f"gradients.{first}": slopes})
        return terms, slopes

    example = [torch.ones((2,) * rank, dtype=dtype) for _, dtype, rank in others]
    traced = make_fx(torch.func.functionalize(function), _SIMPLER)(
        torch.ones(2, dtype=getattr(torch, formula.dtype)), *example
    )
    traced.graph.eliminate_dead_code()
    loads = (f"tl.load(others[{at}] + {rank} * rows, mask)" for at, (*_, rank) in enumerate(others))
    sources = iter(["output", *loads])
    lines = ["def loss(output, others, rows, mask):"]
    for node in traced.graph.nodes:
        if node.op == "output":
            lines.append(f"    return {', '.join(f'v_{it.name}' for it in node.all_input_nodes)}")
        else:
            lines.append(
                f"    v_{node.name} = {next(sources) if node.op == 'placeholder' else _expression(node)}"
            )
    return _jit("\n".join(lines) + "\n")


def _expression(node: Node) -> str:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    if name not in _TEMPLATES or node.kwargs.keys() & {"alpha", "rounding_mode"}:
        raise NotImplementedError(f"{node.target} has no translation")
    # Unlike torch, Triton would let a float64 scalar widen a whole block.
    operands = [it.meta["val"] for it in node.all_input_nodes]
    dtype = (
        max(operands, key=Tensor.dim) if name in (*_COMPARISONS, "isposinf", "isneginf") else node.meta["val"]
    ).dtype
    kind = f"tl.{str(dtype).removeprefix('torch.')}".replace("bool", "int1")

    def operand(index: int, value: Any) -> str:
        if not isinstance(value, Node):
            return f"tl.full((), float('{value}'), {kind})"
        return f"v_{value.name}" if (name, index) == ("where", 0) else f"v_{value.name}.to({kind})"

    return _TEMPLATES[name].format(*(operand(*entry) for entry in enumerate(node.args)))


def _jit(source: str) -> Any:
    """Triton reads a function's source, so the text is registered as if it were a file's."""
    name = f"<lossd {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    scope = {"tl": triton.language, "__name__": __name__}
    exec(compile(source, name, "exec"), scope)
    return triton.jit(scope["loss"])
