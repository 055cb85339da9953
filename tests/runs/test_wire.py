"""Runs as another language meets them: plain JSON, and the generated stubs."""

import io
import json
import math
import queue

import grpc
import pyarrow.parquet as pq
import pytest
from raw_clients import Socket, channel_to, eventually, get, head, metric, post, request
from servers import PATIENCE

from lossd.v1 import runs_pb2 as pb
from lossd.v1.lossd_pb2 import Tensor
from lossd.v1.runs_pb2_grpc import RunServiceStub

ROW = {"id": [1], "prediction": [1], "target": [0]}
INPUTS = {"prediction": Tensor(values=[1]), "target": Tensor(values=[0])}


@pytest.fixture
def name(server, new_name):
    name = new_name()
    assert request(server, "PUT", f"/v1/runs/{name}", {"losses": ["mae"]}).status == 200
    return name


@pytest.fixture
def stub(server):
    with channel_to(server) as channel:
        yield RunServiceStub(channel)


def test_json_keeps_ids_exact_and_spells_infinity(server, name):
    body = """{"id": [9007199254740993, 9007199254740992, "007", 7, 7.0, "7", "Infinity"],
        "prediction": [1, 2, 3, 4, 5, 6, "Infinity"], "target": [0, 0, 0, 0, 0, 0, 0],
        "by": {"g": [1, "1", null, 0, 0, NaN, "[x]"], "absent": null}}"""
    assert post(server, f"/v1/runs/{name}/rows", body.encode()).json() == {"rows": 7}
    report = get(server, f"/v1/runs/{name}/report?by=g").json()
    assert (report["rows"], report["replaced"]) == (5, 2)
    values = {part["by"]["g"]: part["losses"]["mae"]["value"] for part in report["slices"][1:]}
    assert values == {"1": 1.5, "[x]": "Infinity", None: 4.5}
    worst = get(server, f"/v1/runs/{name}/rows?worst=9").json()["rows"]
    assert [row["id"] for row in worst] == ["Infinity", 7, "007", 2**53, 2**53 + 1]
    assert pq.read_table(io.BytesIO(get(server, f"/v1/runs/{name}/rows").body)).num_rows == 5
    page = get(server, f"/v1/runs/{name}/report.html?by=g")
    assert page.headers["content-type"].startswith("text/html") and b"[x]" in page.body


@pytest.mark.parametrize(
    ("method", "ending", "body", "status", "field"),
    [
        ("POST", "/rows", ROW | {"id": [1.5]}, 400, "id"),
        ("POST", "/rows", ROW | {"id": [2**64]}, 400, "id"),
        ("POST", "/rows", ROW | {"id": [True]}, 400, "id"),
        ("POST", "/rows", ROW | {"id": ["\ud800"]}, 400, "id"),
        ("POST", "/rows", ROW | {"id": 1}, 400, "id"),
        ("POST", "/rows", ROW | {"by": ["g"]}, 400, "by"),
        ("POST", "/rows", ROW | {"by": {"g": "north"}}, 400, "by.g"),
        ("POST", "/rows", ROW | {"by": {"g": [{}]}}, 400, "by.g"),
        ("POST", "/rows", ROW | {"by": {f"g{n}": [1] for n in range(65)}}, 413, "by"),
        ("POST", "/rows", ROW | {"target": {"ref": "sha256:" + "0" * 64}}, 404, "target"),
        ("POST", "/rows?scale=2", ROW, 400, "scale"),
        ("POST", "/rows?uid=another", ROW, 404, "run"),
        ("POST", "-absent/rows", ROW, 404, "run"),
        ("PUT", "", {"losses": ["mse"]}, 409, "losses"),
        ("PUT", "", {"losses": ["mae"], "metadata": {}}, 400, "metadata"),
        ("PUT", "", {"losses": ["mae"], "meta": [1]}, 400, "meta"),
        ("PUT", "", {"losses": ["roc_auc"]}, 404, "loss"),
        ("PUT", "x" * 256, {"losses": ["mae"]}, 400, "run"),
        ("PUT", "/report", {"losses": ["mae"]}, 400, "run"),
        ("DELETE", "%0A", None, 400, "run"),
        ("GET", "/report?by=absent", None, 400, "by"),
        ("GET", "/report?confidence=1", None, 400, "confidence"),
        ("GET", "/report?slices=g", None, 400, "slices"),
        ("GET", "/rows?worst=0", None, 400, "worst"),
        ("GET", "/rows?loss=mae", None, 400, "worst"),
        ("GET", "-absent/rows", None, 404, "run"),
    ],
)
def test_refusals(server, name, method, ending, body, status, field):
    reply = request(server, method, f"/v1/runs/{name}{ending}", body)
    assert (reply.status, reply.error["field"]) == (status, field)
    assert get(server, f"/v1/runs/{name}").json()["received"] == 0


def test_the_limit_on_columns_holds_over_all_requests(server, name):
    for first, status in (0, 200), (24, 200), (25, 413):
        by = {f"g{n}": [1] for n in range(first, first + 40)}
        assert post(server, f"/v1/runs/{name}/rows", ROW | {"by": by}).status == status
    assert len(get(server, f"/v1/runs/{name}").json()["by"]) == 64


def test_the_list_comes_in_pages(server, new_name):
    names, listed, after = [new_name() for _ in range(5)], [], ""
    for name in names:
        request(server, "PUT", f"/v1/runs/{name}", {"losses": ["mae"]})
    while after is not None:
        page = get(server, f"/v1/runs?limit=2&after={after}").json()
        assert len(page["runs"]) <= 2
        listed, after = listed + [run["name"] for run in page["runs"]], page["next"]
    assert [name for name in listed if name in names] == sorted(names)


def test_typed_messages(stub, new_name):
    old, new = new_name(), new_name()
    losses = [
        pb.RunLoss(loss="huber", name="h", options={"delta": "10"}),
        pb.RunLoss(loss="calibration_error"),
    ]
    for name, errors in (old, [1, 1, 1]), (new, [2, 4, math.inf]):
        assert stub.PutRun(pb.PutRunRequest(run=name, losses=losses)).run.losses[0].name == "h"
        inputs = {"prediction": errors, "probabilities": [0.25] * 3, "target": [0] * 3}
        rows = pb.AddRowsRequest(
            run=name,
            id=pb.Column(integers=[1, 2, 3]) if name == old else pb.Column(texts=["1", "2", "3"]),
            inputs={key: Tensor(values=values) for key, values in inputs.items()},
            by={"g": pb.Column(texts=["a"], codes=Tensor(values=[0, 0, -1]))},
        )
        assert stub.AddRows(rows).rows == 3
    report = stub.GetReport(pb.GetReportRequest(run=new, baseline=old, by=[pb.Slicing(columns=["g"])])).report
    whole, named, null = report.slices
    assert whole.losses[0].value == math.inf and not whole.losses[0].HasField("standard_error")
    assert (whole.losses[0].difference.verdict, whole.losses[1].value, len(whole.losses[1].bins)) == (
        "worse",
        0.25,
        15,
    )
    assert (named.by[0].value, named.losses[0].value, named.losses[0].difference.value) == ("a", 5, 4.5)
    assert named.losses[0].standard_error == pytest.approx(3) and not null.by[0].HasField("value")
    worst = stub.GetWorstRows(pb.GetWorstRowsRequest(run=new, baseline=old, count=2)).rows
    assert [(row.id, row.difference, row.baseline.value) for row in worst] == [
        ("3", math.inf, 0.5),
        ("2", 7.5, 0.5),
    ]


@pytest.mark.parametrize(
    "column",
    [
        pb.Column(texts=["a"], integers=[1]),
        pb.Column(texts=["a"], codes=Tensor(values=[1])),
        pb.Column(texts=["a"], codes=Tensor(values=[-0.5])),
        pb.Column(numbers=Tensor(dtype="int64", shape=[1], data=b"short")),
        pb.Column(numbers=Tensor(ref="sha256:" + "0" * 64)),
    ],
)
def test_a_malformed_column(stub, name, column):
    with pytest.raises(grpc.RpcError) as refused:
        stub.AddRows(pb.AddRowsRequest(run=name, id=pb.Column(integers=[1]), inputs=INPUTS, by={"g": column}))
    assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT and "by.g" in refused.value.details()


def test_rows_in_flight_during_a_delete_never_reach_the_next_run(server, name):
    body, messages = json.dumps(ROW).encode(), queue.SimpleQueue()
    with Socket(server.http_port) as slow, channel_to(server) as channel:
        slow.send(head(f"/v1/runs/{name}/rows", len(body), "Expect: 100-continue"))
        assert slow.read_head()[0] == 100
        held = metric(server, "lossd_pending_bytes")
        rpc = channel.stream_unary("/lossd.v1.RunService/AddRows").future(iter(messages.get, None), PATIENCE)
        eventually(lambda: metric(server, "lossd_pending_bytes") > held)
        request(server, "DELETE", f"/v1/runs/{name}")
        request(server, "PUT", f"/v1/runs/{name}", {"losses": ["mae"]})
        slow.send(body)
        messages.put(
            pb.AddRowsRequest(run=name, id=pb.Column(integers=[1]), inputs=INPUTS).SerializeToString()
        )
        messages.put(None)
        assert (slow.read_reply().status, rpc.code()) == (404, grpc.StatusCode.NOT_FOUND)
    assert get(server, f"/v1/runs/{name}").json()["received"] == 0


def test_a_report_keeps_its_deadline_and_gives_its_memory_back(server, name):
    post(server, f"/v1/runs/{name}/rows", ROW)
    assert get(server, f"/v1/runs/{name}/report", {"Lossd-Timeout": "0.00001"}).status == 504
    eventually(lambda: metric(server, "lossd_pending_bytes") == 0)
