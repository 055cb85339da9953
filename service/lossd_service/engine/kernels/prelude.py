"""The C++ that comes before every kernel: Inductor's own header, and quicker stand-ins for parts of it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from .elementary import WRITTEN_OUT

INCLUDE = "#include <torch/csrc/inductor/cpp_prefix.h>"

# Inductor's own helper for long sums keeps its stages on the heap, at ten times the cost for short rows.
_SUMS = """
template <class T> struct CascadeSumHelper<T, 4096> {
  T recent{0}, earlier{0};
  int count{0};
  CascadeSumHelper(uint64_t = 0) {}
};
template <class T> C10_ALWAYS_INLINE T cascade_sum_combine(T& data, CascadeSumHelper<T, 4096>* sum) {
  sum->recent = sum->recent + data;
  if (C10_UNLIKELY(++sum->count == 128)) {
    sum->earlier = sum->earlier + sum->recent, sum->recent = T(0), sum->count = 0;
  }
  return sum->recent;
}
template <class T> C10_ALWAYS_INLINE T cascade_sum_final(CascadeSumHelper<T, 4096>* sum) {
  return sum->earlier + sum->recent;
}
"""
# The functions are written for the compiler's own vectors, which are the same on every processor.
_VECTORS = """
#if INDUCTOR_USE_VECTOR_TYPES()
template <class T>
C10_ALWAYS_INLINE T cascade_sum_combine(T& data, int64_t lanes, CascadeSumHelper<T, 4096>* sum) {
  return sum->recent = sum->recent + T::set(T(0), data, lanes);
}
namespace lossd {
using at::vec::Vectorized, at::vec::VectorizedN;
template <class T> struct Of { typedef T Vector __attribute__((vector_size(sizeof(Vectorized<T>)))); };
template <class T> using Vector = typename Of<T>::Vector;
template <class Function, class T> C10_ALWAYS_INLINE Vectorized<T> each(const Vectorized<T>& x) {
  Vector<T> lanes;
  x.store(&lanes);
  lanes = Function::of(lanes);
  return Vectorized<T>::loadu(&lanes);
}
template <class Function, class T, int N> C10_ALWAYS_INLINE VectorizedN<T, N> each(VectorizedN<T, N> x) {
  for (int i = 0; i < N; i++) x[i] = each<Function>(x[i]);
  return x;
}
FUNCTIONS
}
#endif
"""
# torch casts masks between int32 and float64 a lane at a time, but by way of int64 a vector at a time.
_MASKS = """
#if INDUCTOR_USE_VECTOR_TYPES()
template <class To, int M, class From, int N>
struct at::vec::VecMaskCast<To, M, From, N, std::enable_if_t<
    std::is_same_v<void(To, From), void(int, double)> && N == 2 * M
    || std::is_same_v<void(To, From), void(double, int)> && M == 2 * N>> {
  static C10_ALWAYS_INLINE VecMask<To, M> apply(const VecMask<From, N>& mask) {
    return mask.template cast<int64_t, std::max(M, N)>().template cast<To, M>();
  }
};
#endif
"""
_TYPES = {torch.float32: "float", torch.float64: "double", torch.int32: "int32_t", torch.int64: "int64_t"}
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "gt": ">", "eq": "=="}
_SIGNS |= {"__lshift__": "<<", "__rshift__": ">>"}


def prelude() -> str:
    functions = [
        f"struct {name} {{\n{_in_cpp(function, torch.float32)}\n{_in_cpp(function, torch.float64)}\n}};"
        for name, function in WRITTEN_OUT.items()
    ]
    return INCLUDE + _SUMS + _MASKS + _VECTORS.replace("FUNCTIONS", "\n".join(functions))


def _in_cpp(function: Callable[[Tensor], Tensor], dtype: torch.dtype) -> str:
    argument, *steps, result = make_fx(function)(torch.ones(1, dtype=dtype)).graph.nodes
    vector = f"Vector<{_TYPES[dtype]}>"
    lines = [f"static C10_ALWAYS_INLINE {vector} of({vector} {argument}) {{"]
    lines += [f"  auto {step} = {_expression(step)};" for step in steps]
    return "\n".join([*lines, f"  return {result.args[0]};", "}"])


def _expression(node: Node) -> str:
    given, made = (_TYPES.get(it.meta["val"].dtype) for it in ([*node.all_input_nodes, node][0], node))

    def operand(value: Any, kind: str | None = given) -> str:
        if isinstance(value, Node):
            return value.name
        return f"{kind}({value if math.isfinite(value) else str(value).upper().replace('INF', 'INFINITY')})"

    match getattr(node.target, "__name__", "").partition(".")[0], node.args:
        case "scalar_tensor", (number,):
            return f"Vector<{made}>{{}} + {operand(number)}"
        case "zeros_like", _:
            return f"Vector<{made}>{{}}"
        case "view" | "detach", (bits, *_):
            return f"(Vector<{made}>){bits}"
        case "where", (mask, chosen, other):
            return f"{mask} ? {chosen} : {other}"
        case "neg", (value,):
            return f"-{value}"
        case name, (left, right):
            return f"{operand(left)} {_SIGNS[name]} {operand(right)}"
    raise NotImplementedError(node.target)
