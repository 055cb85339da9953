"""What must hold of the decoders for any bytes. The tests run it on seeded mutations.

To fuzz, install atheris and run `python tests/fuzz_decoders.py -max_total_time=300`.
"""

import json
import sys
from contextlib import suppress

import numpy as np
import safetensors.numpy
from google.protobuf.message import DecodeError

from lossd import messages
from lossd.errors import LossdError
from lossd.safetensors import decode as decode_safetensors
from lossd.tensors import DTYPES
from lossd.v1 import lossd_pb2 as pb
from lossd_service.api.codecs import json_requests, runs
from lossd_service.api.codecs.json_replies import encode_error


def check_json(data):
    """What is accepted is what Python's parser and NumPy make of it."""
    tensors, options = json_requests.decode_fields(data)
    compare_json(json.loads(data), tensors, options)


def check_json_batch(data):
    calls = json_requests.decode_batch(data)
    if [encode_error(call) for call in calls if isinstance(call, LossdError)] and not is_json(data):
        return  # a fault inside a tensor fails only its call
    for call, written in zip(calls, json.loads(data)["calls"], strict=True):
        if not isinstance(call, LossdError):
            compare_json(
                {k: v for k, v in written.items() if k not in ("loss", "gradient")},
                call.tensors,
                call.options,
            )


def is_json(data):
    with suppress(ValueError):
        json.loads(data)
        return True
    return False


def compare_json(written, tensors, options):
    assert len(written) == len(tensors) + len(options)
    for name, tensor in tensors.items():
        if isinstance(tensor, np.ndarray) and name in written:
            assert np.array_equal(tensor, np.array(written[name], np.float64), equal_nan=True)
    for value in options.values():
        assert isinstance(value, str | int | float | None) or all(isinstance(item, str) for item in value)


def check_safetensors(data):
    """Where the reference library reads it too, they agree."""
    tensors = decode_safetensors(data)
    with suppress(safetensors.SafetensorError, KeyError, TypeError):
        for name, expected in safetensors.numpy.load(data).items():
            assert (tensors[name].dtype, tensors[name].shape) == (expected.dtype, expected.shape)
            assert expected.dtype == bool or tensors[name].tobytes() == expected.tobytes()


def check_protobuf(data):
    """Where the generated classes read it too, they agree."""
    calls = messages.decode_batch(data).calls
    messages.encode_outcomes([call for call in calls if isinstance(call, LossdError)])
    with suppress(DecodeError):
        for call, expected in zip(calls, pb.StreamRequest.FromString(data).calls, strict=True):
            if isinstance(call, LossdError):
                continue
            assert (call.loss, call.gradient, call.options) == (
                expected.loss,
                expected.gradient,
                expected.options,
            )
            for name, tensor in expected.inputs.items():
                if tensor.data and tensor.dtype != "bool":
                    assert (call.tensors[name].dtype, call.tensors[name].tobytes()) == (
                        DTYPES[tensor.dtype],
                        tensor.data,
                    )


def check_json_rows(data):
    """Ids and slices are what Python's parser makes of them."""
    sent, written = runs.decode_json_rows(data), json.loads(data)
    by = {name: column for name, column in (written.get("by") or {}).items() if column is not None}
    assert repr((sent.id, sent.by)) == repr((written.get("id"), by))


CHECKS = [check_json, check_json_batch, check_safetensors, check_protobuf, check_json_rows]
_CALL = '"p": [[1, 2.5], [-3e2, 4]], "t": [[[0], [1]]], "w": {"ref": "a"}, "wrt": ["p"], "scale": 2'
_INPUTS = {
    "p": pb.Tensor(dtype="float32", shape=[2, 1], data=bytes(range(8))),
    "t": pb.Tensor(dtype="int8", values=[1, 2]),
    "w": pb.Tensor(ref="a"),
}
SEEDS = [
    b"\0{%b}" % _CALL.encode(),
    b'\0{"p": [[1, null], [true, "Infinity"]], "t": [[], []], "x": "-Infinity", "y": NaN}',
    b'\1{"calls": [{"loss": "mse", "gradient": true, %b}, {"loss": "a", "p": [1]}]}' % _CALL.encode(),
    b"\2"
    + safetensors.numpy.save({"p": np.ones((2, 3), np.float32), "t": np.ones(2, bool), "e": np.ones((0, 2))}),
    b"\3"
    + pb.StreamRequest(
        id=3, calls=[pb.Call(loss="a", inputs=_INPUTS, options={"b": "c"})] * 2
    ).SerializeToString(),
    b'\4{"id": [1, "a", 9007199254740993], "by": {"r": ["x", null, 2.5]}, "p": [[1], [2], [3]]}',
]


def check(data):
    """The first byte picks the decoder. The only exception allowed is an error that a reply can carry."""
    try:
        CHECKS[sum(data[:1]) % len(CHECKS)](data[1:])
    except LossdError as error:
        encode_error(error)
        messages.encode_outcomes([error])
        return False
    return True


if __name__ == "__main__":
    import tempfile
    from pathlib import Path

    import atheris

    decoders = [json_requests, *(module for name, module in sys.modules.items() if name.startswith("lossd."))]
    for module in decoders:
        for function in vars(module).values():
            if getattr(function, "__module__", None) == module.__name__ and hasattr(function, "__code__"):
                atheris.instrument_func(function)
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, "-timeout=20", corpus], lambda data: check(data) and None)
        atheris.Fuzz()
