"""Our codecs against the libraries that they stand in for."""

import contextlib
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lossd.safetensors
from lossd import InvalidArgument, LossdError, NotFound, Ref, ResourceExhausted, Result, messages
from lossd.tensors import DTYPES, pieces
from lossd.v1 import lossd_pb2 as pb

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=400)


def every_type():
    return {name: np.arange(6).reshape(2, 3).astype(dtype) for name, dtype in DTYPES.items()}


def test_safetensors_agrees_with_the_library_both_ways():
    ours = every_type() | {
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3)),
        "turned": np.eye(200, 100, 3).T,
    }
    theirs = safetensors.torch.load(b"".join(lossd.safetensors.encode(ours)))
    back = lossd.safetensors.decode(safetensors.torch.save(theirs))
    for name, array in ours.items():
        assert theirs[name].dtype == getattr(torch, array.dtype.name)
        assert theirs[name].double().tolist() == array.astype(float).tolist()
        assert (back[name].dtype, back[name].shape) == (array.dtype, array.shape)
        assert back[name].tobytes() == array.tobytes()


def test_large_tensors_are_not_copied():
    array = np.ones((1000, 100), np.float32)
    for encoded in (lossd.safetensors.encode({"x": array}), messages.encode_call("mse", False, {"x": array})):
        assert np.shares_memory(np.frombuffer(encoded[-1], np.uint8), array)
    file = b"".join(lossd.safetensors.encode({"x": array}))
    assert np.shares_memory(lossd.safetensors.decode(file)["x"], np.frombuffer(file, np.uint8))
    message = b"".join(messages.encode_call("mse", False, {"x": array}))
    assert np.shares_memory(messages.decode_call(message).tensors["x"], np.frombuffer(message, np.uint8))


@pytest.mark.parametrize("size", [1, 7, 64, 1000, 10**6])
def test_pieces_give_the_bytes_in_order_whatever_the_layout(size):
    array = np.arange(5 * 6 * 70, dtype=np.uint8 if size < 8 else np.int64).reshape(5, 6, 70)
    for view in (array, array.T, array[::-2, :, 3:], array[0, 0, ::2]):
        parts = list(pieces(view, size))
        assert b"".join(parts) == view.tobytes()
        assert max(map(len, parts)) <= size


def file_with(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("file", "mentions"),
    [
        (b"abc", "only 3 bytes"),
        (b'{"logits": [1, 2]}', "announce a header"),
        (file_with({"x": entry()})[:20], "inside its header"),
        (file_with([1]), "not a JSON object"),
        (file_with({"x": {"dtype": "F32"}}), "needs a dtype, a shape"),
        (file_with({"x": entry(dtype="F8_E5M2")}, bytes(8)), "F8_E5M2"),
        (file_with({"x": entry(shape=[3])}, bytes(8)), "takes 12"),
        (file_with({"x": entry(shape=[-2, -1])}, bytes(8)), "whole numbers"),
        (file_with({"x": entry(shape=[1] * 8 + [2])}, bytes(8)), "9 axes"),
        (file_with({"x": entry([0, 2**31, 2**31], [0, 0])}), "too large"),
        (file_with({"x": entry(), "y": entry()}, bytes(8)), "starts at byte 0"),
        (file_with({"x": entry(offsets=[4, 12])}, bytes(12)), "starts at byte 4"),
        (file_with({"x": entry()}, bytes(7)), "7 bytes of data"),
        (file_with({"x": entry()}, bytes(9)), "9 bytes of data"),
    ],
)
def test_a_malformed_file_is_explained(file, mentions):
    with pytest.raises(InvalidArgument, match=mentions):
        lossd.safetensors.decode(file)


def test_calls_agree_with_the_generated_classes_both_ways():
    tensors = every_type() | {"stored": Ref("sha256:0"), "scalar": np.array(1.5), "empty": np.zeros((0, 2))}
    ours = messages.encode_batch([messages.encode_call("mse", True, tensors, (("scale", "0"),))] * 2, 7, 0.5)
    request = pb.StreamRequest.FromString(ours)
    assert request.calls[1].inputs["int16"] == pb.Tensor(
        dtype="int16", shape=[2, 3], data=tensors["int16"].tobytes()
    )
    calls, id, timeout = messages.decode_batch(request.SerializeToString())
    assert (len(calls), id, timeout) == (2, 7, 0.5)
    for call in calls:
        assert (call.loss, call.gradient, call.options, call.listed) == ("mse", True, {"scale": "0"}, False)
        assert call.tensors.keys() == tensors.keys()
        for name, tensor in tensors.items():
            np.testing.assert_array_equal(call.tensors[name], tensor, strict=True)


def test_messages_of_one_length_are_not_taken_for_each_other():
    variants = [
        (loss, {"a": np.full(shape, fill, dtype), "b": np.full(12 - np.prod(shape), -fill, dtype)})
        for fill in (1, 2)
        for loss in ("mse", "mae")
        for dtype in (np.float32, np.int32)
        for shape in ((2, 3), (3, 2), (1, 5), (7, 1), (2, 2), (3, 3), (2, 5))
    ]
    encoded = messages.encode_batch(messages.encode_call(loss, False, tensors) for loss, tensors in variants)
    for call, (loss, tensors) in zip(messages.decode_batch(encoded).calls, variants, strict=True):
        assert call.loss == loss
        for name, array in tensors.items():
            np.testing.assert_array_equal(call.tensors[name], array, strict=True)


def test_results_agree_with_the_generated_classes_both_ways():
    result = Result(0.0, -np.inf, 3.0, {"a": np.eye(2)}, {"a": np.ones(2, np.float16)}, np.array(2.0), 0.25)
    ours = b"".join(messages.encode_outcomes([result, NotFound("gone", "features")], id=9))
    response = pb.StreamResponse.FromString(ours)
    assert (response.results[0].result.penalty, response.results[1].error.code) == (0.25, "NOT_FOUND")
    (back, error), id = messages.decode_outcomes(response.SerializeToString())
    assert (repr(back), type(error), error.field, id) == (repr(result), NotFound, "features", 9)
    listed = pb.GradientResponse.FromString(b"".join(messages.encode_result(result, listed=True))).result
    assert listed.hessians["a"] == pb.Tensor(dtype="float16", shape=[2], values=[1, 1])


@pytest.mark.parametrize(
    ("tensor", "mentions"),
    [
        (pb.Tensor(data=bytes(8)), "has no dtype"),
        (pb.Tensor(dtype="float", data=bytes(8)), "unknown dtype 'float'"),
        (pb.Tensor(dtype="float32", shape=[3], data=bytes(8)), "has 8 bytes"),
        (pb.Tensor(shape=[3], values=[1, 2]), "has 2 values"),
        (pb.Tensor(values=[1], ref="sha256:0"), "only one of"),
        (pb.Tensor(dtype="int8", values=[1, 1.5]), "x[1] is 1.5"),
        (pb.Tensor(dtype="uint8", values=[256]), "x[0] is 256"),
        (pb.Tensor(dtype="float16", values=[1e9]), "x[0] is 1e+09"),
    ],
)
def test_a_malformed_tensor_fails_its_call_alone(tensor, mentions):
    good = pb.Call(loss="mse", inputs={"x": pb.Tensor(values=[1, 2])})
    request = pb.BatchRequest(calls=[good, pb.Call(inputs={"x": tensor}), good])
    before, error, after = messages.decode_batch(request.SerializeToString()).calls
    assert isinstance(error, InvalidArgument) and error.field == "x" and mentions in error.message
    assert before.tensors["x"].tolist() == after.tensors["x"].tolist() == [1, 2]


def test_a_batch_has_at_most_ten_thousand_calls():
    assert len(messages.decode_batch(b"\x0a\x00" * 10_000).calls) == 10_000
    with pytest.raises(ResourceExhausted, match="10,000"):
        messages.decode_batch(b"\x0a\x00" * 10_001)


def damaged(message):
    def apply(edits, length):
        changed = bytearray(message)
        for index, byte in edits:
            changed[index] = byte
        return bytes(changed[:length])

    edit = st.tuples(st.integers(0, len(message) - 1), st.integers(0, 255))
    return st.builds(apply, st.lists(edit, max_size=3), st.none() | st.integers(0, len(message)))


SAMPLE = {"logits": np.ones((1, 2), np.float32), "target": np.ones(1, np.uint8)}


@seeded
@given(damaged(b"".join(messages.encode_call("hinge", True, SAMPLE, (("margin", "2"),)))))
def test_a_damaged_call_is_refused_or_read_as_protobuf_reads_it(message):
    try:
        call = messages.decode_call(message)
    except LossdError:
        return
    theirs = pb.Call.FromString(message)
    assert (call.loss, call.gradient, call.options) == (theirs.loss, theirs.gradient, dict(theirs.options))
    for name, tensor in theirs.inputs.items():
        if tensor.data:
            assert (call.tensors[name].shape, call.tensors[name].tobytes()) == (
                tuple(tensor.shape),
                tensor.data,
            )


@seeded
@given(damaged(b"".join(lossd.safetensors.encode(SAMPLE))))
def test_a_damaged_file_is_refused_or_read_as_the_library_reads_it(file):
    with contextlib.suppress(InvalidArgument):
        ours = lossd.safetensors.decode(file)
        assert {n: a.tobytes() for n, a in ours.items()} == {
            name: bytes(tensor["data"]) for name, tensor in safetensors.deserialize(file)
        }
