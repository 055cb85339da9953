"""What one compiled kernel is for, and how it is checked before it serves."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lossd_service.losses import LOSSES, Axes
from lossd_service.losses.inputs import SHARED

from .formula import Arguments, Dot, Formula

Shapes = Mapping[str, tuple[int, ...]]
Run = Callable[[Arguments], None]


class Variant(NamedTuple):
    """A formula with its arguments' types and ranks. Sizes and numbers are free, so variants are few."""

    formula: Formula | Dot
    arguments: tuple[tuple[str, torch.dtype, int], ...]
    device: str
    width: int = 0  # on a GPU, a row's length rounded up to a power of two, which launches are tuned for

    @classmethod
    def of(cls, formula: Formula | Dot, arguments: Arguments) -> "Variant":
        first = next(iter(arguments.values()))
        described = tuple([(name, tensor.dtype, tensor.dim()) for name, tensor in arguments.items()])
        if first.is_cpu:
            return cls(formula, described, "cpu")
        width = 1 << (first.shape[-1] - 1).bit_length() if first.dim() == 2 else 0
        return cls(formula, described, str(first.device), width)

    @property
    def loss(self) -> Formula:
        return self.formula.formula if isinstance(self.formula, Dot) else self.formula

    def fixed_axis(self, name: str, rank: int) -> int | None:
        """The axis of a tile, whose length is compiled in."""
        return (
            rank - 1 if self.formula == self.loss and self.loss.tile and self._has_rows(name, rank) else None
        )

    def resized(self, shapes: Shapes, rows: Callable[[int], int], others: Callable[[int], int]) -> Shapes:
        """These shapes with other lengths for the axis of rows and for the other free axes."""

        def length(name: str, axis: int, old: int) -> int:
            rank = len(shapes[name])
            if axis == self.fixed_axis(name, rank):
                return old
            return rows(old) if axis == 0 and self._has_rows(name, rank) else others(old)

        return {name: tuple(length(name, *it) for it in enumerate(shape)) for name, shape in shapes.items()}

    def sample(self, shapes: Shapes) -> dict[str, Tensor]:
        """Valid arguments, some rows confident and some left out. Nothing of a caller's is used."""
        generator = torch.Generator().manual_seed(0)
        formula, loss, arguments = self.loss, LOSSES[self.loss.loss], {}
        for name, dtype, _ in self.arguments:
            declared = formula.form.inputs.get(name)
            noise = torch.randn(shapes[name], generator=generator)
            if name in loss.options:
                drawn = torch.full_like(
                    noise, loss.traits.example.get(name, loss.options[name].default) or 0.25
                )
            elif name == "features":
                drawn = noise.abs() / shapes[name][1]
            elif declared is None:
                drawn = noise.abs() * (noise > -1) if name == "sample_weight" else noise.abs() + 0.5
            elif declared.axes is Axes.LABEL:
                classes = shapes[formula.form.first][-2 if formula.transposed else -1]
                drawn = torch.randint(classes, shapes[name], generator=generator)
            else:
                noise[: len(noise) // 4] *= 4 if name == "logits" else 1
                turned = formula.transposed and noise.dim() > 2
                drawn = declared.draw(noise.mT).mT if turned else declared.draw(noise)
            arguments[name] = drawn.to(self.device, dtype).contiguous()
        return arguments

    def check(self, run: Run, shapes: Shapes) -> None:
        """Raises unless `run` fills its outputs as the eager definition does, to within rounding."""
        arguments = self.sample(shapes)
        outputs = [name for name in arguments if is_output(name)]
        got, expected = (
            {name: torch.full_like(arguments[name], math.nan) for name in outputs} for _ in range(2)
        )
        run(arguments | got)
        self.formula(arguments | expected)
        computed = 256 * torch.finfo(getattr(torch, self.loss.dtype)).eps
        for name in outputs:
            tolerance = max(computed, 2 * torch.finfo(arguments[name].dtype).eps)
            largest = expected[name].double().nan_to_num(0, 0, 0).abs().max().item()
            if not got[name].double().allclose(expected[name].double(), 0, tolerance * largest):
                raise RuntimeError(f"its `{name}` differs from the eager definition's")

    def _has_rows(self, name: str, rank: int) -> bool:
        declared = self.loss.form.inputs.get(name)
        if declared is None and name.endswith("coefficients") and isinstance(self.formula, Dot):
            return False
        return rank > 0 and not (declared and declared.axes in SHARED)


def is_output(name: str) -> bool:
    return name in ("sum", "terms") or name.startswith(("gradients.", "hessians."))
