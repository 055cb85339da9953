"""The protocol as other clients write it: nested data, typed contents, and malformed requests."""

import gzip
import json
import random
import zlib

import grpc
import httpx
import numpy as np
import pytest
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from lossd_service.api.oip import protos

INFER = "/v2/models/mse/infer"
JSON_SIZE = "Inference-Header-Content-Length"
TARGET = {"name": "target", "datatype": "FP64", "shape": [2, 2], "data": [0, 0, 0, 0]}
PREDICTION = TARGET | {"name": "prediction", "data": [1, 2, 3, 4]}
RAW = {"name": "prediction", "datatype": "FP32", "shape": [2, 2], "parameters": {"binary_data_size": 16}}
RAW_DATA = np.array([1, 2, 3, 4], np.float32).tobytes()


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.http, timeout=120) as client:
        yield client


@pytest.fixture(scope="module")
def rpc(server):
    """Sends a ModelInfer request's bytes."""
    with grpc.insecure_channel(server.grpc.partition("//")[2]) as channel:
        method = "/inference.GRPCInferenceService/ModelInfer"
        yield channel.unary_unary(method, response_deserializer=pb.ModelInferResponse.FromString)


def post(http, request, raw=None, path=INFER):
    text = json.dumps(request).encode()
    return http.post(
        path, content=text + (raw or b""), headers={} if raw is None else {JSON_SIZE: f"{len(text)}"}
    )


def refusal(reply, status=400):
    assert reply.status_code == status, reply.text
    assert isinstance(reply.json()["error"], str)
    return reply.json()["error"]


def message(contents=None, datatype="FP32", **more):
    """A request whose `prediction` has these contents."""
    inputs = [
        {"name": "prediction", "datatype": datatype, "shape": [2], "contents": contents},
        {
            "name": "target",
            "datatype": "FP64",
            "shape": [2],
            "contents": contents and {"fp64_contents": [0, 3]},
        },
    ]
    return pb.ModelInferRequest(model_name="mse", inputs=inputs, **more).SerializeToString()


def total(response):
    return np.frombuffer(response.raw_output_contents[1]).item()


def test_our_protos_agree_with_tritons():
    def compare(ours):
        theirs = pb.DESCRIPTOR.pool.FindMessageTypeByName(ours.full_name)
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            assert (field.number, field.type, field.is_repeated) == (
                other.number,
                other.type,
                other.is_repeated,
            )
        for nested in ours.nested_types:
            compare(nested)

    for ours in protos.FILE.message_types_by_name.values():
        compare(ours)
    theirs = pb.DESCRIPTOR.pool.FindEnumTypeByName("inference.DataType")
    for value in protos.FILE.enum_types_by_name["DataType"].values:
        assert theirs.values_by_name[value.name].number == value.number


@pytest.mark.parametrize("path", [INFER, "/v2/models/mse/versions/1/infer", "/v2/models/%6Dse/infer"])
@pytest.mark.parametrize("data", [[1, 2, 3, 4], [[1, 2], [3, 4]], [True, 2.0, 3, 4]])
def test_json_data_is_flat_or_nested(http, path, data):
    request = {"id": "a", "inputs": [PREDICTION | {"data": data}, TARGET], "outputs": [{"name": "terms"}]}
    reply = post(http, request, path=path)
    assert reply.headers["content-type"] == "application/json" and JSON_SIZE not in reply.headers
    terms = {"name": "terms", "datatype": "FP64", "shape": [2, 2], "data": [1, 4, 9, 16]}
    assert reply.json() == {"model_name": "mse", "model_version": "1", "id": "a", "outputs": [terms]}


def test_data_and_ids_are_told_from_text_that_looks_like_them(http):
    decoy = {"parameters": {"data": [9, 9, 9, 9], "id": "other"}}
    for id in ("a", "b", '"data":[1]', "]"):
        for inputs in ([PREDICTION, TARGET], [decoy | PREDICTION, TARGET], [TARGET | decoy, PREDICTION]):
            for request in ({"id": id, "inputs": inputs}, {"inputs": inputs, "id": id}):
                reply = post(http, request).json()
                assert (reply["id"], reply["outputs"][1]["data"]) == (id, [30])


def test_raw_and_json_tensors_mix(http):
    outputs = [{"name": "gradients.prediction"}, {"name": "sum", "parameters": {"binary_data": False}}]
    request = {"inputs": [TARGET, RAW], "outputs": outputs, "parameters": {"binary_data_output": True}}
    for scale in (1, 2):  # the second time, the layout is known
        reply = post(http, request, (np.frombuffer(RAW_DATA, np.float32) * scale).tobytes())
        size = int(reply.headers[JSON_SIZE])
        assert reply.headers["content-type"] == "application/octet-stream"
        assert json.loads(reply.content[:size])["outputs"][1]["data"] == [30 * scale**2]
        assert np.frombuffer(reply.content[size:], np.float32).tolist() == [
            scale * x for x in (0.5, 1, 1.5, 2)
        ]
    assert post(http, {"inputs": [PREDICTION, TARGET]}, b"").json()["outputs"][0]["data"] == [7.5]


def test_bfloat16_is_widened_in_json(http):
    raw = RAW | {"datatype": "BF16", "parameters": {"binary_data_size": 8}}
    request = {"inputs": [raw, TARGET], "outputs": [{"name": "gradients.prediction"}]}
    (output,) = post(http, request, bytes.fromhex("803f004040408040")).json()["outputs"]
    assert (output["datatype"], output["data"]) == ("FP32", [0.5, 1, 1.5, 2])


@pytest.mark.parametrize(
    ("prediction", "raw", "words"),
    [
        (PREDICTION | {"data": [1, 2, 3]}, None, "prediction has 3 values, but the shape (2, 2) takes 4"),
        (PREDICTION | {"data": [[1, 2, 3], [4]]}, None, "prediction[1] has length 1"),
        (PREDICTION | {"data": [1, 2, [3, 4], []]}, None, "prediction[2] is a list"),
        (PREDICTION | {"data": [[1, 2, 3, 4]]}, None, "nested as (1, 4)"),
        (PREDICTION | {"data": [1, 2, 3, "four"]}, None, "prediction[3] is a string"),
        (PREDICTION | {"data": [1, 2, 3, None]}, None, "prediction[1, 1] is NaN"),
        (PREDICTION | {"datatype": "INT8", "data": [1, 2, 3, 400]}, None, "[1, 1] is 400, which int8"),
        (PREDICTION | {"datatype": "INT64", "data": [1, 2.5, 3, 4]}, None, "[0, 1] is 2.5, which int64"),
        (PREDICTION | {"datatype": "FP32", "data": [1e60, 2, 3, 4]}, None, "which float32 cannot hold"),
        (PREDICTION | {"datatype": "BYTES"}, None, "the datatype 'BYTES'; use one of FP64"),
        (PREDICTION | {"shape": [-1, 2]}, None, "needs a shape of whole numbers"),
        (PREDICTION | {"shape": [1] * 9}, None, "at most 8"),
        (PREDICTION | {"shape": "2,2"}, None, "inputs[0].shape"),
        (PREDICTION | {"name": "target"}, None, "target is given twice"),
        (PREDICTION | {"dtype": "FP32"}, None, "inputs[0].dtype"),
        (RAW, None, "0 bytes follow the JSON"),
        (RAW, RAW_DATA + b"!", "17 bytes follow the JSON"),
        (RAW | {"shape": [5]}, RAW_DATA, "prediction has 16 bytes, but float32 of shape (5,) takes 20"),
        (RAW | {"data": [1, 2, 3, 4]}, RAW_DATA, "either `data` or"),
        (RAW | {"parameters": {}}, None, "either `data` or"),
    ],
)
def test_a_bad_tensor_is_named(http, prediction, raw, words):
    assert words in refusal(post(http, {"inputs": [prediction, TARGET]}, raw))


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"reduction": "sum"}, "reduction: Extra inputs"),
        ({"parameters": {"scale": [2]}}, "scale must be a string, a number or a boolean"),
        ({"model_name": "mae"}, "model_name must be 'mse'"),
        ({"outputs": [{"name": "sums"}]}, "needs the parameter keep_axes"),
        ({"outputs": [{"name": "sum", "parameters": {"scale": 2}}]}, "belongs in the request's own"),
        ({"parameters": {"timeout": -1}}, "microseconds"),
        ({"parameters": {"binary_data_output": "yes"}}, "true or false"),
        ({"parameters": {"target": 1}}, "`target` is given twice"),
        ({"inputs": [PREDICTION] * 65}, "at most 64"),
        ({"id": 7}, "id: Input should be a valid string"),
    ],
)
def test_a_bad_request_is_explained(http, more, words):
    assert words in refusal(post(http, {"inputs": [PREDICTION, TARGET]} | more))


def test_every_failure_under_v2_has_the_protocols_form(http):
    assert "not valid JSON" in refusal(http.post(INFER, content=b"{}" + RAW_DATA))
    assert "no query" in refusal(http.get("/v2/models/mse?scale=2"))
    assert "only 2 bytes" in refusal(http.post(INFER, content=b"{}", headers={JSON_SIZE: "3"}))
    assert "number of bytes" in refusal(http.post(INFER, content=b"{}", headers={JSON_SIZE: "-1"}))
    assert "no query" in refusal(http.post(INFER + "?reduction=sum", content=b"{}"))
    assert "takes POST" in refusal(http.get(INFER), 405)
    assert "takes GET" in refusal(http.post("/v2/models/mse"), 405)
    assert "nothing at" in refusal(http.post("/v2/repository/index"), 404)
    assert "no version" in refusal(http.get("/v2/models/mse/versions/2/config"), 404)
    assert "another site" in refusal(http.post(INFER, headers={"Origin": "http://other.test"}), 403)


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_a_compressed_body_must_be_whole(http, encoding, compress):
    def send(body, encoding=encoding):
        return http.post(INFER, content=body, headers={"Content-Encoding": encoding})

    body = compress(json.dumps({"inputs": [PREDICTION, TARGET]}).encode() + b" " * 500_000)
    assert send(iter([body[:9], body[9:]])).json()["outputs"][0]["data"] == [7.5]
    for broken in (body[:-1], body + b"!", b""):
        assert "cut short, or has more" in refusal(send(broken))
    assert "not valid for its Content-Encoding" in refusal(send(body[1:]))
    assert "not supported" in refusal(send(body, "br"))


@pytest.mark.parametrize(
    ("datatype", "field"),
    [
        ("FP32", "fp32_contents"),
        ("FP64", "fp64_contents"),
        ("INT8", "int_contents"),
        ("INT64", "int64_contents"),
        ("UINT16", "uint_contents"),
        ("UINT64", "uint64_contents"),
        ("BOOL", "bool_contents"),
    ],
)
def test_typed_contents(rpc, datatype, field):
    response = rpc(message({field: [True, False] if datatype == "BOOL" else [1, 0]}, datatype, id="x"))
    assert (response.id, total(response)) == ("x", 10)


def test_fields_may_come_in_any_order_and_ids_differ(rpc):
    raw = pb.ModelInferRequest(raw_input_contents=[RAW_DATA[:8], bytes(16)]).SerializeToString()
    for id in ("one", "two", "", "three"):
        for request in (message(id=id) + raw, raw + message(id=id)):
            response = rpc(request)
            assert (response.id, total(response)) == (id, 5)


@pytest.mark.parametrize(
    ("request_bytes", "words"),
    [
        (message({"fp32_contents": [1]}), "prediction has 1 values"),
        (message({"fp64_contents": [1, 2]}), "belong in fp32_contents"),
        (message({"fp32_contents": [1, 2]}, "FP16"), "only in raw_input_contents"),
        (message({"int_contents": [1, 200]}, "INT8"), "prediction[1] is 200"),
        (message({"fp32_contents": [1, 2]}, raw_input_contents=[bytes(8), bytes(16)]), "has contents"),
        (message(raw_input_contents=[bytes(8)]), "2 inputs, but 1 raw_input_contents"),
        (message(raw_input_contents=[bytes(8), bytes(8)]), "target has 8 bytes"),
        (message({"fp32_contents": [1, 2]})[:-3], "not a valid protobuf message"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_is_explained(rpc, request_bytes, words):
    with pytest.raises(grpc.RpcError) as failure:
        rpc(request_bytes)
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert words in failure.value.details()


def test_damaged_requests_are_never_our_fault(http, rpc):
    chance = random.Random(0)
    odd = [None, True, -1, 2**70, 1e400, "", "\ud800", "value", [], [[]], [1], {}, {"\ud800": 1}, [{}]]

    def changed(node):
        if not isinstance(node, dict | list) or not node or chance.random() < 0.1:
            return chance.choice(odd)
        node = node.copy()
        key = chance.choice([*node] if isinstance(node, dict) else range(len(node)))
        node[key] = changed(node[key])
        return node

    parameters = {"reduction": "sum", "timeout": 10**9, "wrt": "prediction", "scale": 2}
    outputs = [{"name": "terms", "parameters": {"binary_data": True}}]
    request = {"id": "a", "inputs": [RAW, TARGET], "outputs": outputs, "parameters": parameters}
    for _ in range(600):
        reply = post(http, damaged := changed(request), RAW_DATA)
        assert reply.status_code in (200, 400, 504), damaged

    whole = [
        message({"int_contents": [1, 2]}, "INT32", id="a"),
        message(raw_input_contents=[bytes(8), bytes(16)]),
    ]
    for _ in range(600):
        damaged = bytearray(chance.choice(whole))
        damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        try:
            rpc(bytes(damaged))
        except grpc.RpcError as error:
            assert error.code().name in ("INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED"), damaged


@pytest.mark.parametrize(
    ("parameters", "more"),
    [
        ({"content_type": "np"}, {}),  # MLServer's clients send it
        ({"wrt": "prediction"}, {"gradients.prediction": [0.5, 1, 1.5, 2]}),
        ({"reduction": "none"}, {"terms": [1, 4, 9, 16]}),
        ({"hessian": True}, {"gradients.prediction": [0.5, 1, 1.5, 2], "hessians.prediction": [0.5] * 4}),
        ({"keep_axes": 1}, {"sums": [10, 20], "counts": [2, 2], "values": [5, 10]}),
        ({"keep_axes": "0"}, {"sums": [5, 25], "counts": [2, 2], "values": [2.5, 12.5]}),
    ],
)
def test_with_no_outputs_named_the_reply_has_all_that_the_parameters_ask_for(http, rpc, parameters, more):
    reply = post(http, {"inputs": [PREDICTION, TARGET], "parameters": parameters}).json()
    over_rest = {output["name"]: output["data"] for output in reply["outputs"]}
    response = rpc(typed_request(PREDICTION, parameters).SerializeToString())
    raw_outputs = zip(response.outputs, response.raw_output_contents, strict=True)
    over_grpc = {output.name: np.frombuffer(data).tolist() for output, data in raw_outputs}
    assert over_rest == over_grpc == {"value": over_rest["value"], "sum": [30], "count": [4], **more}


def typed_request(prediction, parameters):
    inputs = [
        {
            "name": it["name"],
            "datatype": "FP64",
            "shape": it["shape"],
            "contents": {"fp64_contents": it["data"]},
        }
        for it in (prediction, TARGET)
        if it["name"] not in parameters
    ]
    kinds = {bool: "bool_param", int: "int64_param", str: "string_param"}
    typed = {name: {kinds[type(value)]: value} for name, value in parameters.items()}
    return pb.ModelInferRequest(model_name="mse", inputs=inputs, parameters=typed)


def test_a_kept_axis_is_an_output(http):
    request = {
        "inputs": [PREDICTION, TARGET],
        "parameters": {"keep_axes": [0]},
        "outputs": [{"name": "values"}],
    }
    assert post(http, request).json()["outputs"] == [
        {"name": "values", "datatype": "FP64", "shape": [2], "data": [2.5, 12.5]}
    ]


def test_each_reply_on_a_stream_is_final_and_errors_say_where(server, http):
    ref, bad = "sha256:" + "0" * 64, PREDICTION | {"data": [1, 2, np.nan, 4]}
    requests = [
        typed_request(PREDICTION, {}),
        typed_request(bad, {}),
        typed_request(PREDICTION, {"target": ref}),
    ]
    with grpc.insecure_channel(server.grpc.partition("//")[2]) as channel:
        stub = GRPCInferenceServiceStub(channel)
        replies = [reply.infer_response.parameters for reply in stub.ModelStreamInfer(iter(requests))]
        trailers = [dict(stub.ModelInfer.future(request).trailing_metadata()) for request in requests[1:]]
    assert [reply["triton_final_response"].bool_param for reply in replies] == [True] * 3
    assert replies[1]["index"].string_param == trailers[0]["lossd-index"] == "1,0"
    assert replies[2]["ref"].string_param == trailers[1]["lossd-ref-bin"].decode() == ref
    assert post(http, {"inputs": [bad, TARGET]}).json()["index"] == [1, 0]
    assert post(http, {"inputs": [PREDICTION], "parameters": {"target": ref}}).json()["ref"] == ref


def test_the_names_of_sparse_features_have_dots(http):
    tensors = {"features.indptr": [0, 1, 2], "features.indices": [1, 0], "features.values": [2, 3]}
    tensors |= {"coefficients": [10, 1], "target": [0, 0]}
    inputs = [
        {"name": name, "datatype": "INT64", "shape": [len(it)], "data": it} for name, it in tensors.items()
    ]
    reply = post(http, {"inputs": inputs, "outputs": [{"name": "gradients.coefficients"}]})
    assert reply.json()["outputs"][0]["data"] == [90, 4]
