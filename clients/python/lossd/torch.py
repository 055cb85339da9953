"""Train a torch model through the service: `RemoteLoss(client, "cross_entropy")(logits=z, target=y)`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lossd.client.blocking import Client
from lossd.errors import InvalidArgument
from lossd.result import Result

__all__ = ["RemoteLoss"]


class RemoteLoss(torch.nn.Module):
    """A loss of the service, with a real backward. `options` go with every call, and may be tensors or refs.

    It returns the value, or with `reduction="none"` the terms: float64 for a float64 model, else float32.
    Where the model's output is NaN or has overflowed, so is the result, and a GradScaler skips the step.
    """

    def __init__(self, client: Client, loss: str, **options: Any) -> None:
        super().__init__()
        self.client, self.loss, self.options = client, loss, options

    def extra_repr(self) -> str:
        return ", ".join([repr(self.loss), *(f"{name}={value!r}" for name, value in self.options.items())])

    @torch.compiler.disable
    def forward(self, *unnamed: Any, **inputs: Any) -> Tensor:
        description = self.client.describe(self.loss)
        if unnamed:
            names = ", ".join(f"{name}=…" for name in description["forms"][0])
            raise TypeError(f"RemoteLoss takes its inputs by name: ({names})")
        call = _Call(self.client, description, self.options | inputs)
        return _Function.apply(call, *(call.fields[name] for name in call.wrt))


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: "_Call", *tensors: Tensor) -> Tensor:
        value, gradients = call.forward()
        ctx.call, ctx.gradients = call, len(gradients)
        ctx.save_for_backward(*(gradients or tensors))  # so that torch frees them, or sees them change
        if gradients:
            call.fields = {"axis": call.fields.get("axis")}
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("RemoteLoss has no second derivative, so it cannot serve create_graph=True")
        call, saved = ctx.call, ctx.saved_tensors
        if not ctx.gradients:
            return None, *call.weighted_gradients(upstream)
        # Autograd casts these to each input's type: only now, so that a scaled loss keeps small entries.
        return None, *(it * call.spread(upstream.to(it.device), it) for it in saved)


class _Call:
    """One forward pass, and what its backward pass needs."""

    def __init__(self, client: Client, description: Mapping[str, Any], fields: Mapping[str, Any]) -> None:
        self.client, self.description, self.loss = client, description, description["name"]
        self.fields = {name: value for name, value in fields.items() if value is not None}
        tensors = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
        differentiable = {each["name"] for each in description["inputs"] if each["differentiable"]}
        outputs = differentiable | {form[0] for form in description["forms"]}
        self.outputs = [name for name in tensors if name in outputs]
        self.wrt = [name for name, it in tensors.items() if it.requires_grad and torch.is_grad_enabled()]
        for name in set(self.wrt) - differentiable if differentiable else ():
            raise InvalidArgument(f"{name} requires grad, but {self.loss} has none for it; detach it", name)

        models = [tensors[name] for name in self.outputs]
        wide = any(it.dtype is torch.float64 for it in models)
        dtype = str(self.fields.setdefault("dtype", "float64" if wide else "float32"))
        self.dtype = torch.float64 if "float64" in dtype else torch.float32
        self.device = next((it.device for it in (*models, *tensors.values())), None)
        self.spoilt = False  # by a non-finite output
        self.per_term = self.fields.get("reduction") == "none"
        self.separable = description["term"] != "call" and "features" not in self.fields

    def forward(self) -> tuple[Tensor, list[Tensor]]:
        """The result, and the gradients of its sum unless they depend on what comes from upstream."""
        now = self.description["differentiable"] and (self.separable or not self.per_term)
        wrt = self.wrt if now else []
        if "logits" in self.outputs and self.description["differentiable"]:
            self.fields["logits"] = _overflow_as_nan(self.fields["logits"], self.description["term"])
        try:
            return self._send(wrt)
        except InvalidArgument as error:
            if error.field not in self.outputs or self.fields[error.field].isfinite().all():
                raise
        return self._with_nans(wrt)

    def spread(self, per_term: Tensor, like: Tensor) -> Tensor:
        """One number a term, shaped to broadcast over an input."""
        if per_term.numel() == like.numel():
            return per_term.reshape(like.shape)
        axes = {each["name"]: each["default"] for each in self.description["options"]}
        if per_term.dim() and "axis" in axes and self.description["term"] != "example":
            return per_term.unsqueeze(
                int(axes["axis"] if self.fields.get("axis") is None else self.fields["axis"])
            )
        return _leading(per_term, like.dim())

    def weighted_gradients(self, upstream: Tensor) -> list[Tensor]:
        """Where terms share inputs, the upstream gradient goes to the service as their weights."""
        if not upstream.isfinite().all() or self.spoilt:
            return self._nans(self.wrt)

        def weighted(factors: Tensor) -> list[Tensor]:
            return self._send(self.wrt, sample_weight=self._weights(factors), l1=None, l2=None)[1]

        # Weights cannot be negative, and where rows interact a weight of 0 would take its row away.
        if (upstream > 0 if self.description["term"] == "call" else upstream >= 0).all():
            return weighted(upstream)
        lift = torch.full_like(upstream, 2 * upstream.abs().max().item() or 1)
        return [more - less for more, less in zip(weighted(upstream + lift), weighted(lift), strict=True)]

    def _send(self, wrt: list[str], **changes: Any) -> tuple[Tensor, list[Tensor]]:
        ask = self.client.gradient if wrt else self.client.loss
        result: Result = ask(self.loss, **self.fields | changes | {"wrt": wrt or None})
        value = result.terms if self.per_term else result.value
        return torch.as_tensor(value, dtype=self.dtype, device=self.device), [
            result.gradients[it] for it in wrt
        ]

    def _with_nans(self, wrt: list[str]) -> tuple[Tensor, list[Tensor]]:
        """What torch gives where the service refuses: NaN in the terms that a bad output reaches."""
        stand_ins = {name: self.fields[name].detach().nan_to_num() for name in self.outputs}
        zeros, _ = self._send([], **stand_ins, sample_weight=0)  # any other fault of the call still raises
        self.spoilt = True
        if not (self.per_term and self.separable):
            return zeros + math.nan, self._nans(wrt)
        bad = torch.zeros_like(zeros, dtype=torch.bool)
        for name in self.outputs:
            output = self.fields[name]
            shape = self.spread(zeros, output).shape
            odd, masked = (
                it.sum_to_size(shape).view(zeros.shape) for it in (~output.isfinite(), output == -math.inf)
            )
            # Masking some of a row's classes is no fault.
            bad |= (odd > masked) | (odd == output.numel() // zeros.numel()) if name == "logits" else odd > 0
        terms, gradients = self._send(wrt, sample_weight=self._weights((~bad).to(self.dtype)))
        return terms.masked_fill(bad, math.nan), [
            it.masked_fill(self.spread(bad, it), math.nan) for it in gradients
        ]

    def _weights(self, factors: Tensor) -> Tensor:
        given = self.fields.get("sample_weight", 1.0)
        if isinstance(given, str):
            raise InvalidArgument("here sample_weight must be a tensor, not a ref", "sample_weight")
        return factors * _leading(torch.as_tensor(given, device=factors.device), factors.dim())

    def _nans(self, names: list[str]) -> list[Tensor]:
        return [torch.full_like(self.fields[name], math.nan) for name in names]


def _leading(tensor: Tensor, axes: int) -> Tensor:
    return tensor.reshape((*tensor.shape, *(1,) * axes)[:axes])


def _overflow_as_nan(logits: Tensor, term: str) -> Tensor:
    """The service gives an infinite logit its limit, where torch gives NaN. Among classes, -inf is a mask."""
    low = math.nan if term == "element" else -math.inf
    if not logits.numel() or (logits.max() < math.inf and (low == low or logits.min() > -math.inf)):
        return logits
    return logits.nan_to_num(math.nan, math.nan, low)
