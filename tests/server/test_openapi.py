"""The OpenAPI document is valid, and true of the server."""

import jsonschema
import known_answers
import pytest
import raw_clients as raw
from openapi_spec_validator import validate


@pytest.fixture(scope="module")
def document(server):
    return raw.get(server, "/openapi.json").json()


def errors_in(document, content, value):
    schema = {**content["content"]["application/json"]["schema"], "components": document["components"]}
    return [error.message for error in jsonschema.Draft202012Validator(schema).iter_errors(value)]


def test_it_is_valid(document):
    validate(document)


def test_each_loss_has_a_schema_of_its_own(server, document):
    for loss in raw.get(server, "/v1/losses").json()["losses"]:
        body = document["paths"][f"/v1/loss/{loss['name']}"]["post"]["requestBody"]
        name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        fields = {field["name"] for field in loss["inputs"] + loss["options"]}
        assert document["components"]["schemas"][name]["properties"].keys() == fields
        assert errors_in(document, body, loss["example"]) == []
        assert errors_in(document, body, {**loss["example"], "misspelt": 1})
        assert (f"/v1/gradient/{loss['name']}" in document["paths"]) == loss["differentiable"]


def test_known_calls_and_their_replies_fit_their_schemas(server, document):
    for vector in known_answers.load():
        path = f"/v1/{'gradient' if known_answers.wants_gradient(vector) else 'loss'}/{vector['loss']}"
        reply = raw.post(server, path, vector["request"])
        if reply.status != 404:
            operation = document["paths"][path]["post"]
            assert errors_in(document, operation["responses"][str(reply.status)], reply.json()) == []
        if reply.status == 200:
            assert errors_in(document, operation["requestBody"], vector["request"]) == [], vector["name"]


@pytest.mark.parametrize("path", ["/v1/losses", "/v1/tensors", "/v1/info", "/healthz", "/readyz"])
def test_other_replies_fit_theirs(server, document, path):
    assert (
        errors_in(document, document["paths"][path]["get"]["responses"]["200"], raw.get(server, path).json())
        == []
    )
