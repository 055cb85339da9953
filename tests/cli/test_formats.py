"""Every format gives scikit-learn's number, across many batches."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from scipy.special import softmax
from sklearn.metrics import log_loss

pytestmark = pytest.mark.usefixtures("small_batches")

RANDOM = np.random.default_rng(7)
Z = RANDOM.normal(size=(300, 3))
Y = RANDOM.integers(0, 3, 300)
EXPECTED = log_loss(Y, softmax(Z, axis=1))
COLUMNS = pd.DataFrame({"z0": Z[:, 0], "y": Y, "z1": Z[:, 1], "z2": Z[:, 2], "fold": np.arange(300) % 4})
LISTS = pd.DataFrame({"z": Z.tolist(), "y": Y})


def json_lines(frame, path):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in frame.to_dict("records")))


WRITERS = {
    "a.csv": lambda path: COLUMNS.to_csv(path),
    "a.tsv": lambda path: COLUMNS.to_csv(path, sep="\t", index=False),
    "a.csv.gz": lambda path: COLUMNS.to_csv(path, index=False),
    "lists.csv": lambda path: LISTS.to_csv(path, index=False),
    "a.jsonl": lambda path: json_lines(COLUMNS, path),
    "lists.jsonl": lambda path: json_lines(LISTS, path),
    "a.json": lambda path: Path(path).write_text(json.dumps(LISTS.to_dict("records"), indent=1)),
    "a.parquet": lambda path: COLUMNS.to_parquet(path, row_group_size=70),
    "lists.parquet": lambda path: LISTS.to_parquet(path),
    "tensors.parquet": lambda path: pq.write_table(
        pa.table({"z": pa.FixedShapeTensorArray.from_numpy_ndarray(Z), "y": Y}), path
    ),
    "text.parquet": lambda path: COLUMNS.astype(str).astype({"y": "category"}).to_parquet(path),
    "parts": lambda path: COLUMNS.to_parquet(path, partition_cols=["fold"]),
    "by_label": lambda path: COLUMNS.to_parquet(path, partition_cols=["y"]),
    "a.npz": lambda path: np.savez(path, z=Z, y=Y),
    "odd.npz": lambda path: np.savez_compressed(path, z=np.asfortranarray(Z), y=Y.astype(">i2")),
    "a.safetensors": lambda path: safetensors.torch.save_file(
        {"z": torch.tensor(Z), "y": torch.tensor(Y)}, path
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format(lossd, name):
    WRITERS[name](name)
    reply = lossd(f"eval cross_entropy {name} logits='z*' target=y --json").json
    assert reply["value"] == pytest.approx(EXPECTED, rel=1e-12)
    assert reply["sum"] == pytest.approx(300 * EXPECTED, rel=1e-12)
    assert reply["count"] == 300


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl", "a.parquet", "a.npz", "a.safetensors"])
def test_standard_input(lossd, name):
    WRITERS[name](name)
    line = [sys.executable, "-m", "lossd", "eval", "cross_entropy", "-", "logits=z*", "target=y", "--json"]
    reply = json.loads(subprocess.check_output(line, input=Path(name).read_bytes()))
    assert reply["value"] == pytest.approx(EXPECTED, rel=1e-12)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "a.npz", "a.safetensors"])
def test_a_file_cut_short_is_refused(lossd, name):
    WRITERS[name](name)
    Path(name).write_bytes(Path(name).read_bytes()[:-100])
    error = lossd(f"eval cross_entropy {name} logits='z*' target=y").error
    assert "cut short" in error or "not a valid safetensors file" in error


@pytest.mark.parametrize(
    ("dtype", "as_numpy"),
    [(torch.bfloat16, ml_dtypes.bfloat16), (torch.float16, np.float16), (torch.float32, np.float32)],
)
def test_narrow_floats_are_computed_in_float64(lossd, dtype, as_numpy):
    safetensors.torch.save_file({"logits": torch.tensor(Z).to(dtype), "target": torch.tensor(Y)}, "a.st")
    expected = log_loss(Y, softmax(Z.astype(np.float32).astype(as_numpy).astype(float), axis=1))
    assert lossd("eval cross_entropy a.st --json --worst 1").json["value"] == pytest.approx(
        expected, rel=1e-12
    )


def test_a_directory_groups_by_its_folders_and_names_the_part_at_fault(lossd):
    WRITERS["parts"]("parts")
    Path("parts/_SUCCESS").touch()
    Path("parts/README.md").write_text("notes")
    groups = lossd("eval cross_entropy parts logits='z*' target=y --by fold --json").json["groups"]
    assert [it["value"] for it in groups] == pytest.approx(
        [log_loss(Y[i::4], softmax(Z[i::4], 1)) for i in range(4)]
    )

    COLUMNS.head(2).assign(z1=[0, None]).to_parquet("parts/late.parquet")
    error = lossd("eval cross_entropy parts logits='z*' target=y").error
    assert "row 302 (row 2 of late.parquet), column z1: the cell is empty" in error
    COLUMNS.drop(columns="z2").to_parquet("parts/late.parquet")
    assert "late.parquet has no column z2" in lossd("eval cross_entropy parts logits='z*' target=y").error
    Path("parts/late.parquet").write_bytes(b"")
    assert "late.parquet is damaged" in lossd("eval cross_entropy parts logits='z*' target=y").error


def test_arrays_keep_their_further_axes(lossd):
    logits, labels = torch.tensor(Z.reshape(75, 3, 2, 2)), torch.tensor(Y.reshape(75, 2, 2))
    np.savez("a.npz", logits=logits.numpy(), target=labels.numpy())
    expected = torch.nn.functional.cross_entropy(logits, labels).item()
    assert lossd("eval cross_entropy a.npz axis=1 --json").json["value"] == pytest.approx(expected)
    assert "axis=0 is the file's rows" in lossd("eval cross_entropy a.npz axis=0").error


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"prediction": [1.0, 2], "target": [1.0]}, "prediction is (2,), target is (1,)"),
        ({"prediction": np.array([1.0], object), "target": [1.0]}, "Python objects"),
        ({"prediction": [1j], "target": [1.0]}, "complex128"),
        ({"prediction": [1.0, np.nan], "target": [1, 2]}, "row 2, column prediction: the value is NaN"),
        ({"prediction": [], "target": []}, "no rows"),
    ],
)
def test_bad_arrays(lossd, arrays, message):
    np.savez("a.npz", **arrays)
    assert message in lossd("eval mse a.npz").error


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"z": [1, 2], "y": 0}', "column z: it is not a list of 3 numbers"),
        ('{"z": [1, null, 2], "y": 0}', "column z: it is not a list of 3 numbers"),
        ('{"z": [1, "x", 2], "y": 0}', "column z: it is not a list of 3 numbers"),
        ('{"z": 4, "y": 0}', "column z: it is not a list of 3 numbers"),
        ('{"z": [1, 2, 3]}', "column y: the cell is empty"),
        ('{"z": [1, 2, 3], "y": NaN}', "column y: the value is NaN"),
        ('{"z": [1, 2, 3], "y": {"a": 1}}', "column y: "),
        ('{"z": [1, 2, 3], "y"', "it is not JSON"),
        ("[1, 2]", "it is not a JSON object"),
    ],
)
@pytest.mark.parametrize("place", [1, 150, 300])
def test_a_bad_json_line_is_named_or_skipped(lossd, line, message, place):
    json_lines(LISTS, "a.jsonl")
    lines = Path("a.jsonl").read_text().splitlines()
    lines.insert(place, line)
    Path("a.jsonl").write_text("\n" + "\n".join(lines))
    error = lossd("eval cross_entropy a.jsonl logits=z target=y").error
    assert f"row {place + 1} (line {place + 2})" in error
    assert message in error
    reply = lossd("eval cross_entropy a.jsonl logits=z target=y --missing skip --json").json
    assert (reply["value"], reply["skipped"]) == (pytest.approx(EXPECTED), 1)


def test_json_takes_infinities_as_python_and_the_service_write_them(lossd):
    rows = ['{"z": [0, -Infinity, 0], "y": 0}', '{"z": [0, "-Infinity", 0], "y": "2"}']
    Path("a.jsonl").write_text("\n".join(rows))
    assert lossd("eval cross_entropy a.jsonl logits=z target=y --json").json["value"] == pytest.approx(
        np.log(2)
    )


def test_other_files_say_what_they_are(lossd):
    np.save("a.npy", Z)
    Path("a.gz").write_bytes(gzip.compress(b""))
    Path("empty").mkdir()
    Path("noise").write_bytes(b"\x01" + RANDOM.bytes(5000))
    assert "numpy.savez" in lossd("eval mse a.npy").error
    assert "no rows" in lossd("eval mse a.gz").error
    assert "no Parquet files" in lossd("eval mse empty").error
    assert "no file 'nowhere.csv'" in lossd("eval mse nowhere.csv").error
    assert "\x1b" not in lossd("eval mse noise").error
