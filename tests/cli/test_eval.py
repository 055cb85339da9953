"""Inputs, labels and the results that `lossd eval` gives."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.special import softmax
from sklearn import metrics

from lossd.cli.eval.plot import Histogram

pytestmark = pytest.mark.usefixtures("small_batches")

RANDOM = np.random.default_rng(3)
Z = RANDOM.normal(size=(400, 3))
Q = softmax(Z, axis=1)
Y = RANDOM.integers(0, 3, 400)
ANIMALS = np.array(["fox", "cat", "dog"])
DATA = pd.DataFrame(
    {
        "id": [f"r{i}" for i in range(400)],
        **{f"z{i}": Z[:, i] for i in range(3)},
        **{f"p_{name}": Q[:, i] for i, name in enumerate(ANIMALS)},
        "y": Y,
        "animal": ANIMALS[Y],
        "guess": ANIMALS[Z.argmax(1)],
        "is_cat": np.where(Y == 1, "yes", "no"),
        "padded": np.where(np.arange(400) % 5, Y, -100),
        "price": RANDOM.normal(size=400),
        "w": RANDOM.uniform(size=400),
        "region": RANDOM.choice(["north", "NA", ""], 400),
    }
)


@pytest.fixture(autouse=True)
def data(lossd):
    DATA.to_csv("a.csv", index=False)


def logits(d):
    return torch.tensor(d[["z0", "z1", "z2"]].to_numpy())


def tensor(column):
    return torch.tensor(column.to_numpy())


CASES = {
    "mse prediction=z0 target=price sample_weight=w": lambda d: metrics.mean_squared_error(
        d.price, d.z0, sample_weight=d.w
    ),
    "rmse prediction=z0 target=price scale=2": lambda d: 2 * metrics.root_mean_squared_error(d.price, d.z0),
    "huber prediction=z0 target=price delta=0.5": lambda d: F.huber_loss(
        tensor(d.z0), tensor(d.price), delta=0.5
    ),
    "mae prediction=z0,z1 target=z2,price sample_weight=w": lambda d: metrics.mean_absolute_error(
        d[["z2", "price"]], d[["z0", "z1"]], sample_weight=d.w
    ),
    "mae prediction=z0 target=price reduction=sum": lambda d: (d.z0 - d.price).abs().sum(),
    "l1_penalty coefficients=price": lambda d: d.price.abs().sum(),
    "euclidean prediction=z0 target=price": lambda d: ((d.z0 - d.price) ** 2).mean() / 2,
    "cross_entropy probabilities='p_*' target=animal classes=fox,cat,dog": lambda d: F.cross_entropy(
        logits(d), tensor(d.y)
    ),
    "cross_entropy logits=z2,z0,z1 target=animal classes=Dog,fox,cat": lambda d: F.cross_entropy(
        logits(d), tensor(d.y)
    ),
    "cross_entropy logits='z?' target=padded": lambda d: F.cross_entropy(logits(d), tensor(d.padded)),
    "cross_entropy logits='z*' target=y class_weight=0.5,1.5,1": lambda d: F.cross_entropy(
        logits(d), tensor(d.y), torch.tensor([0.5, 1.5, 1], dtype=torch.float64)
    ),
    "binary_cross_entropy probabilities=p_cat target=is_cat classes=no,yes": lambda d: metrics.log_loss(
        d.y == 1, d.p_cat
    ),
    "hinge prediction=z1 target=is_cat classes=yes,no": lambda d: metrics.hinge_loss(d.y != 1, d.z1),
    "zero_one prediction=guess target=animal classes=cat,dog,fox": lambda d: metrics.zero_one_loss(
        d.animal, d.guess
    ),
    "mse features=z0,z1 coefficients=2,-1 intercept=0.5 l2=3 target=price": lambda d: (
        metrics.mean_squared_error(d.price, 2 * d.z0 - d.z1 + 0.5) + 3 * 2.5
    ),
    "info_nce left='z*' right='p_*' temperature=1": lambda d: F.cross_entropy(
        F.normalize(logits(d)) @ F.normalize(logits(d).softmax(1)).T, torch.arange(len(d))
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_whole_and_each_group_match_other_libraries(lossd, case):
    loss, arguments = case.split(" ", 1)
    reply = lossd(f"eval {loss} a.csv {arguments} --by region --json").json
    assert reply["value"] == pytest.approx(float(CASES[case](DATA)), rel=1e-10)
    expected = {name or None: float(CASES[case](rows)) for name, rows in DATA.groupby("region")}
    assert {it["group"]: it["value"] for it in reply["groups"]} == pytest.approx(expected, rel=1e-10)
    assert sum(it["count"] for it in reply["groups"]) == pytest.approx(reply["count"])


def test_every_loss_of_the_catalogue_reads_its_example_from_a_file(lossd, client):
    for loss in client.losses():
        arrays = {name: np.array(it) for name, it in loss["example"].items() if isinstance(it, list)}
        options = " ".join(f"{name}={it}" for name, it in loss["example"].items() if name not in arrays)
        np.savez("a.npz", **arrays)
        reply = lossd(f"eval {loss['name']} a.npz {options} --worst 1 --json --url {client.url}").json
        assert reply["value"] == pytest.approx(client.loss(loss["name"], **loss["example"]).value), loss[
            "name"
        ]


def test_the_mapping_and_the_groups_are_shown(lossd):
    shown = lossd("eval cross_entropy a.csv logits='z*' target=animal classes=fox,cat,dog --by region").out
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    assert lines[0] == f"cross_entropy = {metrics.log_loss(Y, Q):.10g}"
    assert lines[1:5] == [
        "logits z0, z1, z2",
        "target animal",
        "classes fox = z0, cat = z1, dog = z2",
        "rows 400",
    ]
    assert lines[-1].startswith("(missing) ")
    assert lines[-1].split()[2] == str((DATA.region == "").sum())


def test_a_pattern_keeps_the_files_order_and_leaves_named_columns(lossd):
    Path("b.csv").write_text("z10,z2,zone,z1\n0,1,2,3\n")
    ran = lossd("eval cross_entropy b.csv logits='z*' target=zone --json")
    assert ran.json["inputs"] == {"logits": ["z10", "z2", "z1"], "target": ["zone"]}
    assert ran.json["value"] == pytest.approx(-np.log(softmax([0, 1, 3])[2]))


def test_classes_that_contradict_the_columns_names(lossd):
    line = "eval zero_one a.csv target=animal classes=cat,dog,fox --json"
    assert "write classes=fox,cat,dog" in lossd(f"{line} logits='p_*'").error
    listed = lossd(f"{line} logits=p_fox,p_cat,p_dog")
    assert listed.json["value"] == pytest.approx(np.mean(Z.argmax(1) != (Y - 1) % 3))
    assert "check the order" in listed.err


def test_classes_may_be_numbers(lossd):
    Path("b.csv").write_text("a,b,y\n0,1,7.0\n0,1,3\n")
    worst = lossd("eval zero_one b.csv logits=a,b target=y classes=7,3 --worst 2 --json").json["worst"]
    assert [(it["row"], it["loss"]) for it in worst] == [(1, 1), (2, 0)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "cross_entropy a.csv probabilities='p_*' target=animal",
            "add classes=fox,cat,dog with all 3 classes",
        ),
        ("logistic a.csv logits=z0 target=is_cat", "add classes=no,yes with the negative class first"),
        ("cross_entropy a.csv logits=z0,z1 target=animal classes=cat,dog", "'fox' is not one of the classes"),
        (
            "cross_entropy a.csv logits='z*' target=animal classes=cat,dog",
            "2 labels (cat, dog), but logits has 3",
        ),
        ("logistic a.csv logits=z0 target=animal classes=cat,dog,fox", "3 labels"),
        ("logistic a.csv logits=z0 target=animal classes=cat,cat", "different labels"),
        ("entropy a.csv logits=z0", "classes"),
        ("mse a.csv prediction=z0 target=animal", "column animal: "),
        ("mse a.csv prediction=z0", "mse needs target=COLUMN; the file's columns are id, z0"),
        ("mse a.csv prediction='z*' target=price", "prediction has 3, target has 1"),
        ("mse a.csv prediction='x*' target=price", "no column matches 'x*'"),
        ("mse a.csv predicton=z0 target=price", "prediction"),
        ("mse a.csv prediction=z0 z1 target=price", "'z1' is not NAME=VALUE"),
        ("mse a.csv prediction=z0 prediction=z1", "given twice"),
        ("mse a.csv prediction=z0 target=price --by regoin", "did you mean region?"),
        ("mse a.csv prediction=z0 target=price reduction=none", "--terms"),
        ("hinge a.csv prediction=z0 target=is_cat classes=no,yes margin=wide", "margin"),
        ("logistic a.csv probabilities=p_cat target=y", "binary_cross_entropy"),
        ("mse a.csv prediction=z0 target=price --terms a.csv", "would write over the input"),
        ("mse a.csv prediction=z0 target=price --terms no/t.csv", "a directory that exists"),
        ("mse a.csv prediction=z0 target=price --plot p.txt", ".png"),
    ],
)
def test_a_mistake_gets_its_remedy(lossd, arguments, message):
    assert message in lossd(f"eval {arguments}").error


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("y", 3, "row 351 (line 352), column y: target is 3"),
        ("p_cat", 1.5, "row 351 (line 352), column p_cat: probabilities is 1.5"),
        ("p_cat", 1, "row 351 (line 352), columns p_fox, p_cat, p_dog: probabilities"),
        ("w", -1, "row 351 (line 352), column w: sample_weight is -1"),
    ],
)
def test_the_servers_complaint_is_placed_in_the_file(lossd, column, value, message):
    DATA.assign(**{column: DATA[column].mask(DATA.index == 350, value)}).to_csv("a.csv", index=False)
    assert message in lossd("eval cross_entropy a.csv probabilities='p_*' target=y sample_weight=w").error


def test_rows_of_weight_0_may_hold_anything_but_some_row_must_count(lossd):
    Path("b.csv").write_text("prediction,target,w,g\n1,3,2,a\n,x,0,b\n")
    reply = lossd("eval mse b.csv sample_weight=w --by g --json").json
    assert (reply["value"], reply["count"], [it["value"] for it in reply["groups"]]) == (4, 2, [4, None])
    Path("b.csv").write_text("prediction,target,w\n1,3,0\n")
    assert "no row counts" in lossd("eval mse b.csv sample_weight=w").error


def test_an_infinite_loss_is_explained_and_fails_the_gate(lossd):
    Path("b.csv").write_text("p,y\n" + "0.5,1\n" * 1000 + "0,1\n" + "0.5,0\n" * 1000 + "1,0\n")
    line = "eval binary_cross_entropy b.csv probabilities=p target=y"
    ran = lossd(f"{line} --json")
    assert (ran.json["value"], ran.json["infinite"]) == ("Infinity", {"rows": 2, "first_row": 1001})
    assert "2 rows have an infinite loss; the first is row 1001 (line 1002)" in ran.err
    assert "epsilon=1e-15" in ran.err
    assert lossd(f"{line} --max 1e300 --plot p.png").status == 1
    floored = lossd(f"{line} epsilon=1e-15 --json").json["sum"]
    assert floored == pytest.approx(2000 * np.log(2) + 2 * 34.5, abs=0.1)


@pytest.mark.parametrize(("limit", "status"), [("4.01", 0), ("4", 0), ("3.99", 1), ("0", 1)])
def test_max_sets_the_status(lossd, limit, status):
    Path("b.csv").write_text("prediction,target\n1,3\n")
    ran = lossd(f"eval mse b.csv --max {limit} --json")
    assert (ran.status, json.loads(ran.out)["value"], "above --max" in ran.err) == (status, 4, bool(status))


def test_worst(lossd):
    worst = lossd("eval mse a.csv prediction=z0 target=price --worst 7 --json").json["worst"]
    expected = ((DATA.z0 - DATA.price) ** 2).nlargest(7)
    assert [(it["row"], it["line"], it["cells"]["id"]) for it in worst] == [
        (i + 1, i + 2, f"r{i}") for i in expected.index
    ]
    assert [it["loss"] for it in worst] == pytest.approx(expected.tolist())


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("t.csv", pd.read_csv),
        ("t.tsv", pd.read_table),
        ("t.parquet", pd.read_parquet),
        ("t.jsonl", lambda path: pd.read_json(path, lines=True)),
    ],
)
def test_terms(lossd, name, read):
    DATA.assign(y=DATA.y.mask(DATA.index == 5)).to_csv("a.csv", index=False)
    assert lossd(f"eval cross_entropy a.csv logits='z*' target=y --missing skip --terms {name}").status == 0
    terms, kept = read(name), np.delete(np.arange(400), 5)
    assert list(terms) == ["row", "id", "loss"]
    assert terms.row.tolist() == (kept + 1).tolist()
    assert terms.id.tolist() == DATA.id[kept].tolist()
    assert terms.loss.tolist() == pytest.approx(-np.log(Q[kept, Y[kept]]))


def test_a_failed_run_keeps_the_earlier_terms(lossd):
    Path("t.csv").write_text("earlier")
    DATA.assign(price=DATA.price.mask(DATA.index == 399)).to_csv("a.csv", index=False)
    assert "row 400" in lossd("eval mse a.csv prediction=z0 target=price --terms t.csv").error
    assert Path("t.csv").read_text() == "earlier"


def test_a_files_text_stays_text(lossd):
    texts = ["=1+1", "@SUM(A1)", "+cmd", "-2+3", "\t=A1", "-2.5", "\x1b[31mred", "two\nlines", "\u202eback"]
    pd.DataFrame({"=g": texts, "prediction": 1, "target": 2}).to_csv("b.csv", index=False)
    ran = lossd("eval mse b.csv --by =g --worst 9 --terms t.csv")
    assert not set(ran.out + ran.err) & {"\x1b", "\u202e"}
    assert "\\x1b[31mred" in ran.out
    assert "two\\nlines" in ran.out
    with open("t.csv", newline="", encoding="utf-8") as file:
        written = [row[1] for row in csv.reader(file)]
    assert written == ["'=g", "'=1+1", "'@SUM(A1)", "'+cmd", "'-2+3", "'=A1", *texts[5:]]


def test_groups_that_look_alike_are_remarked_on(lossd):
    Path("b.csv").write_text("g,prediction,target\nnorth,1,2\nNorth.,1,2\n")
    assert "'north' and 'North.' are spelled differently" in lossd("eval mse b.csv --by g").err


def test_plot(lossd):
    assert lossd("eval mse a.csv prediction=z0 target=price --plot p.png").status == 0
    pixels = np.array(Image.open("p.png").convert("RGB"))
    assert (pixels == (0x63, 0x66, 0xF1)).all(axis=-1).mean() > 0.01


def test_the_histogram_keeps_each_loss_to_a_part_in_two_thousand():
    losses = RANDOM.normal(size=1000) * 10.0 ** RANDOM.integers(-20, 20, 1000)
    histogram = Histogram()
    for part in np.split(np.append(losses, [np.inf] * 10), 10):
        histogram.add(part)
    assert np.repeat(*histogram.bins()) == pytest.approx(np.sort(losses), rel=5e-4, abs=0)
