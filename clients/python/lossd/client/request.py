"""A call as the caller writes it, and as it is sent."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from lossd.client.arrays import is_torch, snapshot, to_array, to_torch
from lossd.client.sparse import expand_sparse
from lossd.client.transports.connection import SMALL
from lossd.errors import InvalidArgument
from lossd.messages import encode_call
from lossd.result import Result
from lossd.tensors import DTYPE_NAMES, Buffer, Ref, checked_shape


class Call:
    """One call of a batch: `Call("mae", gradient=True, prediction=p, target=t)`."""

    __slots__ = ("fields", "gradient", "loss")

    def __init__(self, loss: str, gradient: bool = False, **fields: Any) -> None:
        self.loss = loss
        self.gradient = gradient
        self.fields = fields

    def __repr__(self) -> str:
        return f"Call({self.loss!r}, gradient={self.gradient}, {'=…, '.join(self.fields)}=…)"


def refuse(fields: Mapping[str, Any], user: str, *names: str, **values: str) -> None:
    """Raises for these options, or these values of options, which would have no effect."""
    for name, value in fields.items():
        if name in names and value is not None and value is not False:
            raise InvalidArgument(f"{user} does not take `{name}`", name)
        if name in values and value == values[name]:
            raise InvalidArgument(f"{user} does not take `{name}={value!r}`", name)


class Fields:
    """Inputs and options, sorted into arrays or refs, and text. The server knows which is which by name."""

    __slots__ = ("devices", "has_refs", "options", "size", "tensors")

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.tensors: dict[str, np.ndarray | Ref] = {}
        self.options: tuple[tuple[str, str], ...] = ()
        self.devices: dict[str, Any] = {}  # of the inputs that came from torch
        self.has_refs = False
        self.size = 0
        for name, value in (expand_sparse(fields) if "features" in fields else fields).items():
            if type(value) is np.ndarray and value.dtype in DTYPE_NAMES:
                self.tensors[name] = value
                self.size += value.nbytes
            elif value is not None:
                self._add(name, value)

    def _add(self, name: str, value: Any) -> None:
        if isinstance(value, dict) and value.keys() == {"ref"}:
            value = Ref(value["ref"])
        if isinstance(value, str):
            if isinstance(value, Ref) or value.startswith("sha256:"):
                self.tensors[name], self.has_refs = Ref(value), True
            else:
                self.options += ((name, value),)
        elif isinstance(value, bool | np.bool_):
            self.options += ((name, "true" if value else "false"),)
        elif isinstance(value, int | np.integer):
            self.options += ((name, str(int(value))),)
        elif isinstance(value, float):
            self.options += ((name, repr(float(value))),)
        elif name in ("wrt", "keep_axes") and isinstance(value, Iterable):
            self.options += ((name, ",".join(map(str, value))),)
        elif name == "dtype":  # such as np.float32 or torch.float32
            self.options += ((name, getattr(value, "__name__", str(value)).removeprefix("torch.")),)
        else:
            self.tensors[name] = array = to_array(value, name)
            self.size += array.nbytes
            if is_torch(value):
                self.devices[name] = value.device

    def adapt(self, result: Result) -> None:
        """Gives a caller who sent torch tensors the same back."""
        for output, array in result.outputs.items():
            name = output.partition(".")[2] or next(iter(self.devices))
            if name in self.devices:
                result.put(output, to_torch(array, self.devices[name]))


class Request(Fields):
    """A call, ready to send. One that is small is encoded at once, so that no fault in it can stop a pack."""

    __slots__ = ("gradient", "is_small", "loss", "pieces")

    def __init__(self, loss: str, gradient: bool, fields: Mapping[str, Any]) -> None:
        Fields.__init__(self, fields)
        if not isinstance(loss, str):
            raise InvalidArgument(f"a loss is named by a string, such as 'mse', not by {loss!r:.60}", "loss")
        self.loss, self.gradient = loss, gradient
        self.is_small = self.size <= SMALL and not self.has_refs
        self.pieces: list[Buffer] | None = None
        if self.size <= SMALL:
            self.pieces = self.encode()
        else:
            for name, tensor in self.tensors.items():
                checked_shape(getattr(tensor, "shape", ()), name)

    def detach(self) -> Self:
        """Stops viewing the caller's arrays, so that they may change before the call is sent."""
        if self.pieces is not None:
            self.pieces = [b"".join(self.pieces)]
        if not self.is_small:
            self.tensors = {n: t if isinstance(t, Ref) else snapshot(t) for n, t in self.tensors.items()}
        return self

    def encode(self) -> list[Buffer]:
        try:
            return self.pieces or encode_call(self.loss, self.gradient, self.tensors, self.options)
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"the call cannot be sent: {error}") from None
