"""`lossd eval --run` and `lossd runs`."""

import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lossd as package

pytestmark = pytest.mark.usefixtures("small_batches")

RANDOM = np.random.default_rng(9)
PRICE = RANDOM.normal(size=200)
DATA = pd.DataFrame(
    {
        "id": ["007", "7", *map(str, 2**63 - 1 - np.arange(198))],
        "price": PRICE,
        "old": PRICE + RANDOM.normal(0, 2, 200),
        "new": PRICE + RANDOM.normal(0, 1, 200),
        "zip": RANDOM.choice(["01234", "1234", ""], 200),
        "user": RANDOM.integers(0, 50, 200),
    }
)
FEED = "eval huber a.csv target=price delta=2 --id id"


@pytest.fixture
def names(lossd, server):
    DATA.to_csv("a.csv", index=False)
    made = [f"{side}/{uuid.uuid4()}" for side in ("old", "new")]
    yield made
    with package.Client(server.http) as client:
        for name in {*made} & {it["name"] for it in client.runs()}:
            client.run(name).delete()


def test_runs_from_files_give_the_report_and_the_gate_of_compare(lossd, names, client):
    old, new = names
    slicing = f"--by zip --cluster user --url {client.url}"
    for column, name in (("old", old), ("new", new), ("new", new)):
        assert lossd(f"{FEED} prediction={column} --run {name} {slicing}").status == 0
    line = "compare a.csv target=price delta=2 --id id --baseline prediction=old --candidate prediction=new"
    expected = lossd(f"{line} --loss huber {slicing} --worst 3 --json").json
    report = lossd(f"runs {new} --baseline {old} {slicing} --require better --worst 3 --json").json
    assert (report["rows"], report["replaced"]) == (200, 200)
    assert [it["by"] for it in report["slices"]] == [it["by"] for it in expected["slices"]]
    assert {it["by"].get("zip") for it in report["slices"][1:]} == {"01234", "1234", None}
    for ours, theirs in zip(report["slices"], expected["slices"], strict=True):
        intervals = [it["losses"]["huber"]["difference"]["interval"] for it in (ours, theirs)]
        assert intervals[0] == pytest.approx(intervals[1])
    assert [it["id"] for it in report["worst"]] == [it["id"] for it in expected["worst"]]

    failed = lossd(f"runs {old} --baseline {new} --require no-worse --report gate.html")
    assert (failed.status, "huber is worse" in failed.err) == (1, True)
    assert new in Path("gate.html").read_text("utf-8")
    assert [new, "400", "huber"] in [line.split()[:3] for line in lossd("runs").out.splitlines()]


@pytest.mark.parametrize(("column", "value", "message"), [("id", "007", "007"), ("new", np.nan, "row 200")])
def test_a_bad_file_leaves_no_run(lossd, names, column, value, message):
    DATA.assign(**{column: DATA[column].mask(DATA.index == 199, value)}).to_csv("a.csv", index=False)
    assert message in lossd(f"{FEED} prediction=new --run {names[0]}").error
    assert names[0] not in [it["name"] for it in lossd("runs --json").json["runs"]]


def test_a_file_feeds_a_run_that_has_its_loss_among_others(lossd, names, server):
    with package.Client(server.http) as client:
        client.run(names[0], losses=["mae", {"loss": "huber", "name": "wide", "delta": 2}])
    assert (
        "other losses or options"
        in lossd(f"{FEED.replace('=2', '=3')} prediction=new --run {names[0]}").error
    )
    assert lossd(f"{FEED} prediction=new --run {names[0]}").status == 0
    mae = lossd(f"runs {names[0]} --json").json["slices"][0]["losses"]["mae"]
    assert mae["value"] == pytest.approx((DATA.new - DATA.price).abs().mean())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("eval mae a.csv prediction=new target=price --run x", "--run needs --id"),
        ("eval mae a.csv prediction=new target=price scale=2 --id id --run x", "leave out scale"),
        ("runs --by zip", "--by goes with a run's name"),
        ("runs x --require better", "needs a --baseline"),
        ("runs no-such-run", "no-such-run"),
    ],
)
def test_a_mistake_gets_its_remedy(lossd, names, line, message):
    assert message in lossd(line).error


def test_a_shard_of_one_class_feeds_a_run_of_auc(lossd, names):
    for label, scores in ((0, "a,0.1\nb,0.6"), (1, "c,0.4\nd,0.9")):
        Path("b.csv").write_text(f"id,p\n{scores}\n")
        assert lossd(f"eval auc b.csv probabilities=p target={label} --id id --run {names[0]}").status == 0
    assert lossd(f"runs {names[0]} --json").json["slices"][0]["losses"]["auc"]["value"] == 0.75
