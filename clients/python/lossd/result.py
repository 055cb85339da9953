"""What a call returns."""

from dataclasses import dataclass, field
from typing import Any

from lossd.errors import LossdError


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


Outcome = Result | LossdError
