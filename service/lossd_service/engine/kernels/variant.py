"""What one compiled kernel is for, and how it is checked before it serves."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lossd_service.losses import Axes

from .formula import Arguments, Formula

Shapes = Mapping[str, tuple[int, ...]]
Run = Callable[[Arguments], None]


class Variant(NamedTuple):
    """A formula with its arguments' types and ranks. Sizes and numeric options are free, so variants are few."""

    formula: Formula
    arguments: tuple[tuple[str, torch.dtype, int], ...]
    device: str
    breadth: int = 0  # on a GPU, the order of magnitude of a row's length, which launches are tuned for

    @classmethod
    def of(cls, formula: Formula, arguments: Arguments) -> "Variant":
        first = next(iter(arguments.values()))
        described = tuple([(name, tensor.dtype, tensor.dim()) for name, tensor in arguments.items()])
        if first.is_cpu:
            return cls(formula, described, "cpu")
        return cls(formula, described, "cuda", first.shape[-1].bit_length() // 3 if first.dim() == 2 else 0)

    def sample(self, shapes: Shapes, numbers: Mapping[str, float], device: str) -> dict[str, Tensor]:
        """Valid arguments of these shapes, some rows confident and some left out. No caller's data is used."""
        generator = torch.Generator().manual_seed(0)
        form, arguments = self.formula.form, {}
        for name, dtype, _ in self.arguments:
            declared = form.inputs.get(name)
            noise = torch.randn(shapes[name], generator=generator, dtype=torch.float64)
            if name in numbers:
                drawn = torch.full_like(noise, numbers[name])
            elif declared is None:
                drawn = noise.abs() * (noise > -1) if name == "sample_weight" else noise.abs() + 0.5
            elif declared.axes is Axes.LABEL:
                classes = shapes[form.first][-2 if self.formula.transposed else -1]
                drawn = torch.randint(classes, shapes[name], generator=generator)
            else:
                noise[: len(noise) // 4] *= 4 if name == "logits" else 1
                turned = self.formula.transposed and noise.dim() > 2
                drawn = declared.draw(noise.mT).mT if turned else declared.draw(noise)
            arguments[name] = drawn.to(device, dtype).contiguous()
        return arguments


def is_output(name: str) -> bool:
    return name in ("sum", "terms") or name.startswith(("gradients.", "hessians."))


def check_agreement(run: Run, reference: Run, arguments: Arguments, dtype: torch.dtype) -> None:
    """Raises unless both fill their outputs alike, to within what computing in `dtype` allows."""
    outputs = [name for name in arguments if is_output(name)]
    results = []
    for function in (run, reference):
        fresh = {name: torch.full_like(arguments[name], math.nan) for name in outputs}
        function({**arguments, **fresh})
        results.append(fresh)
    for name in outputs:
        got, expected = (result[name].double() for result in results)
        tolerance = max(256 * torch.finfo(dtype).eps, 2 * torch.finfo(arguments[name].dtype).eps)
        largest = expected.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(
            got, expected, rtol=0, atol=tolerance * largest, msg=f"{name} differs from eager"
        )
