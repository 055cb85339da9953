"""A fit to and from `FitResponse`. A `FitRequest` is a `Call` without its last field."""

import numpy as np

from lossd.messages import wire
from lossd.messages.tensor import Raw, head, read_tensor
from lossd.result import Fit
from lossd.tensors import Buffer, from_bytes, to_bytes
from lossd.v1.lossd_pb2 import FitResponse

_ARRAYS = {
    "intercept": FitResponse.INTERCEPT_FIELD_NUMBER,
    "coefficients": FitResponse.COEFFICIENTS_FIELD_NUMBER,
}


def fit_tensors(fit: Fit) -> dict[str, np.ndarray]:
    """Each field by its name, as a safetensors reply has them."""
    return {name: np.asarray(getattr(fit, name)) for name in Fit.__slots__}


def fit_from_tensors(tensors: dict[str, np.ndarray]) -> Fit:
    value, penalty, iterations = (tensors[name].item() for name in ("value", "penalty", "iterations"))
    return Fit(tensors["coefficients"], tensors["intercept"], value, penalty, iterations)


def encode_fit(fit: Fit, listed: bool = False) -> list[Buffer]:
    numbers = FitResponse(value=fit.value, penalty=fit.penalty, iterations=fit.iterations)
    pieces: list[Buffer] = [numbers.SerializeToString()]
    for name, field in _ARRAYS.items():
        array = np.asarray(getattr(fit, name), np.float64)
        pieces += head(field, None, array.dtype, array.shape, listed), to_bytes(array)
    return pieces


def decode_fit(data: Buffer) -> Fit:
    """The reply to a request of raw tensors. Its arrays are copies."""
    arrays = {}
    for name, field in _ARRAYS.items():
        spans, _ = wire.split(data, (0, len(data)), field, 1, f"{name} in one fit")
        if not (spans and isinstance(tensor := read_tensor(data, spans[0], name), Raw)):
            raise wire.malformed(f"{name} was expected as raw bytes")
        arrays[name] = from_bytes(tensor.dtype, tensor.shape, data, tensor.span[0]).copy()
    numbers = wire.parse(FitResponse, data)
    return Fit(**arrays, value=numbers.value, penalty=numbers.penalty, iterations=numbers.iterations)
