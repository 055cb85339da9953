"""The OpenAPI document is valid, and true of the server."""

import httpx
import jsonschema
import known_answers
import pytest
from openapi_spec_validator import validate

JSON = "application/json"


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.http, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def document(http):
    return http.get("/openapi.json").json()


@pytest.fixture(scope="module")
def errors_in(document):
    """Stricter than the document: an object may hold only the fields that its schema lists."""
    closed = {
        name: {"additionalProperties": False} | schema if "properties" in schema else schema
        for name, schema in document["components"]["schemas"].items()
    }

    def errors(part, value):
        schema = {**part["content"][JSON]["schema"], "components": {"schemas": closed}}
        return [error.message for error in jsonschema.Draft202012Validator(schema).iter_errors(value)]

    return errors


@pytest.fixture(scope="module")
def send(http, document, errors_in):
    """Sends a request with the path's examples, and checks the reply against the document."""

    def checked(method, path, body=None, status=200, **parameters):
        operation = document["paths"][path][method]
        listed = {it["name"]: it for it in operation.get("parameters", ())}
        assert parameters.keys() <= listed.keys()
        parts = {
            name: parameters.pop(name, it.get("example")) for name, it in listed.items() if it["in"] == "path"
        }
        reply = http.request(method, path.format(**parts), json=body, params=parameters)
        assert reply.status_code == status, (path, reply.text)
        assert errors_in(operation["responses"][str(status)], reply.json()) == [], path
        if body and status == 200:
            assert errors_in(operation["requestBody"], body) == [], path
        return reply.json()

    return checked


def examples(document, path, method="post"):
    return [
        it["value"]
        for it in document["paths"][path][method]["requestBody"]["content"][JSON]["examples"].values()
    ]


def fields(document, part):
    schema = part["content"][JSON]["schema"]
    name = schema.get("anyOf", [schema])[0]["$ref"].rpartition("/")[2]
    return document["components"]["schemas"][name]["properties"].keys()


def test_it_is_valid(document):
    validate(document)


def test_each_loss_lists_just_what_it_takes_and_returns(http, document, send, errors_in):
    for loss in http.get("/v1/losses").json()["losses"]:
        assert (f"/v1/gradient/{loss['name']}" in document["paths"]) == loss["differentiable"]
        for kind in ("loss", "gradient")[: 1 + loss["differentiable"]]:
            path = f"/v1/{kind}/{loss['name']}"
            operation, example = document["paths"][path]["post"], examples(document, path)[0]
            takes, returned = fields(document, operation["requestBody"]), {*send("post", path, example)}
            assert {it["name"] for it in loss["inputs"] + loss["options"]} - takes <= {"wrt", "hessian"}
            assert ("wrt" in takes) == (kind == "gradient")
            assert errors_in(operation["requestBody"], {**example, "misspelt": 1})
            for option in {"hessian": True}, {"reduction": "none"}, {"keep_axes": [0]}:
                reply = http.post(path, json=example | option)
                is_listed = not errors_in(operation["requestBody"], example | option)
                assert reply.is_success == is_listed, (path, option, reply.text)
                returned |= reply.json().keys() - {"error"}
            assert returned | ({"penalty"} if loss["linear"] else set()) == fields(
                document, operation["responses"]["200"]
            )


def test_known_calls_and_their_replies_fit_their_schemas(http, document, errors_in):
    for vector in known_answers.load():
        path = f"/v1/{'gradient' if known_answers.wants_gradient(vector) else 'loss'}/{vector['loss']}"
        reply = http.post(path, json=vector["request"])
        if path in document["paths"]:
            operation = document["paths"][path]["post"]
            assert errors_in(operation["responses"][str(reply.status_code)], reply.json()) == []
        if reply.is_success:
            assert errors_in(operation["requestBody"], vector["request"]) == [], vector["name"]


def test_fits_fit_their_schemas(http, document, errors_in):
    fitted = set()
    for loss in http.get("/v1/losses").json()["losses"]:
        path = f"/v1/fit/{loss['name']}"
        assert (path in document["paths"]) == loss["fit"]
        if loss["fit"]:
            operation, (example,) = document["paths"][path]["post"], examples(document, path)
            reply = http.post(path, json=example)
            assert errors_in(operation["requestBody"], example) == []
            assert errors_in(operation["requestBody"], example | loss["example"])
            assert errors_in(operation["responses"][str(reply.status_code)], reply.json()) == []
            assert reply.is_success, reply.text
            fitted.add(loss["name"])
    assert fitted >= {"mse", "binary_cross_entropy", "cross_entropy"}


def test_a_loss_with_a_last_step_takes_totals(send):
    assert send("post", "/v1/gradient/rmse", {"sum": 8, "count": 2})["value"] == 2


def test_the_examples_with_a_ref_work_once_the_tensor_is_stored(document, send):
    _, with_ref = examples(document, "/v1/loss/mse")
    assert send("post", "/v1/loss/mse", with_ref, 404)["error"]["ref"] == with_ref["target"]["ref"]
    send("post", "/v1/tensors", *examples(document, "/v1/tensors"))
    assert send("post", "/v1/loss/mse", with_ref)["sum"] == 2**2 + 3**2 + 1.5**2
    by_numbers, by_ref = (send("post", "/v1/batch", it) for it in examples(document, "/v1/batch"))
    assert by_numbers == by_ref
    send("get", "/v1/tensors/{ref}")
    send("delete", "/v1/tensors/{ref}")


def test_runs_fit_their_schemas(document, send):
    run = "/v1/runs/{run}"
    (definition,), (rows,) = examples(document, run, "put"), examples(document, f"{run}/rows")
    send("put", run, definition)
    send("post", f"{run}/rows", rows)
    send("put", run, {"losses": ["mae"]}, 409)
    assert send("post", f"{run}/rows", rows | {"target": [1, 0, 7, 1]}, 400)["error"]["index"] == [2]
    losses = ["binary_cross_entropy", {"loss": "brier", "name": "b"}, "auc", "calibration_error"]
    for name, probabilities in ("schema-a", [0.5] * 4), ("schema-b", [0, 0.1, 0.2, 0.9]):
        send("put", run, {"losses": losses}, run=name)
        send("post", f"{run}/rows", rows | {"probabilities": probabilities}, run=name)
    for paired in {}, {"baseline": "schema-a"}:
        assert len(send("get", f"{run}/report", run="schema-b", by="region", **paired)["slices"]) == 3
        assert send("get", f"{run}/rows", run="schema-b", worst=2, **paired)["rows"][0]["value"] == "Infinity"
    send("get", "/v1/runs", limit=1)
    for name in "model-a", "schema-a", "schema-b":
        send("get", run, run=name)
        send("delete", run, run=name)


def test_the_inference_protocol_fits_its_schemas(document, send):
    paths = [path for path in document["paths"] if path.startswith("/v2")]
    assert "/v2/models/{name}/infer" in paths
    for path in paths:
        method, body = ("post", *examples(document, path)) if path.endswith("/infer") else ("get", None)
        send(method, path, body)
        if "{name}" in path:
            send(method, path, body, 404, name="msee")


@pytest.mark.parametrize("path", ["/v1/losses", "/v1/tensors", "/v1/info", "/healthz", "/readyz"])
def test_other_replies_fit_theirs(send, path):
    send("get", path)
