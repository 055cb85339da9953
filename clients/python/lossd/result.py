"""What a call returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lossd.errors import LossdError

# The kinds of output. Each is an attribute of `Result`, and a field of the protobuf message of that name.
KEPT = ("sums", "counts", "values")
ARRAYS = (*KEPT, "terms")
DERIVATIVES = ("gradients", "hessians")  # an array for each input


@dataclass(slots=True)
class Result:
    """A loss and its derivatives. Adding `sum` and `count` over batches gives a data set's exact loss."""

    value: float
    sum: float
    count: float
    gradients: dict[str, Any] = field(default_factory=dict)
    hessians: dict[str, Any] = field(default_factory=dict)
    terms: Any = None
    penalty: float | None = None
    sums: Any = None
    counts: Any = None
    values: Any = None

    @property
    def outputs(self) -> Mapping[str, Any]:
        """Every array by its name, such as `terms` or `gradients.logits`."""
        outputs = {}
        for kind in ARRAYS:
            if (array := getattr(self, kind)) is not None:
                outputs[kind] = array
        for kind in DERIVATIVES:
            for name, array in getattr(self, kind).items():
                outputs[f"{kind}.{name}"] = array
        return outputs

    def put(self, output: str, array: Any) -> None:
        kind, _, name = output.partition(".")
        if name:
            getattr(self, kind)[name] = array
        else:
            setattr(self, kind, array)


@dataclass(slots=True)
class Fit:
    """The linear model that minimises J = L + R. `value` is J there, and `penalty` is R's part of it."""

    coefficients: Any
    intercept: Any
    value: float
    penalty: float
    iterations: int


Outcome = Result | LossdError
