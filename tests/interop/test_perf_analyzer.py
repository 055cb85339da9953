"""NVIDIA's perf_analyzer runs against the server. Any failed call ends its run with an error."""

import csv
import json
import subprocess

import pytest
from servers import PATIENCE

pytestmark = pytest.mark.external

ZEROS = "-m cross_entropy --shape logits:32,10 --shape target:32 --input-data zero"


def analyze(server, folder, transport, flags):
    address = getattr(server, transport).partition("//")[2]
    brief = "--measurement-mode count_windows --measurement-request-count 20 --stability-percentage 999 -p 50"
    command = f"perf_analyzer -i {transport} -u {address} -f report.csv {brief} {flags}".split()
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=PATIENCE)
    assert run.returncode == 0, run.stdout + run.stderr
    (row,) = csv.DictReader((folder / "report.csv").read_text().splitlines())
    assert float(row["Inferences/Second"]) > 0


@pytest.mark.parametrize(
    ("transport", "flags"),
    [
        ("http", ""),
        ("http", "--async --concurrency-range 4 -x 1"),
        ("http", "--output-tensor-format json"),
        ("grpc", "--request-parameter label_smoothing:0.1:string"),
        ("grpc", "--async --concurrency-range 4"),
        ("grpc", "--streaming --async --concurrency-range 4"),
    ],
)
def test_generated_data(server, tmp_path, transport, flags):
    analyze(server, tmp_path, transport, f"{ZEROS} {flags}")


def test_json_inputs(server, tmp_path):
    """In JSON, perf_analyzer sends only the first row, whatever shape it declares."""
    analyze(server, tmp_path, "http", ZEROS.replace(":32", ":1") + " --input-tensor-format json")


def test_data_from_a_file(server, tmp_path):
    tensor = {"content": [0.5, 1.0], "shape": [2]}
    (tmp_path / "data.json").write_text(json.dumps({"data": [{"prediction": tensor, "target": tensor}]}))
    analyze(server, tmp_path, "http", "-m huber --input-data data.json")
