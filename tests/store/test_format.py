"""format_1/ was written by the first release. It must always open, so never change it."""

import asyncio
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import lossd
from lossd_service.store import Store

WEIGHTS = "sha256:662b293ee3689cf9f89d327c9a25f2636a5cd90064a049a1fb1a343ee481e5d1"
LABELS = "sha256:6513c427fc26c2cd8545d6bf3553c5687288eaf26ae9b5bc26c846d3f0a44fed"


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "data")


def test_format_1_opens(directory):
    store = Store(directory, 1 << 20)
    assert set(asyncio.run(store.list())) == {
        lossd.StoredTensor(WEIGHTS, "float32", (2, 3), False),
        lossd.StoredTensor(LABELS, "int64", (3,), True),
    }
    assert store.get(WEIGHTS).tolist() == [[1, 2, 3], [-4, 0.5, 6]]
    assert store.get(LABELS).tolist() == [2, 0, 1]
    assert not store.get(WEIGHTS).flags.writeable


def test_the_same_tensor_keeps_its_ref_and_is_a_plain_safetensors_file(tmp_path):
    weights = np.float32([[1, 2, 3], [-4, 0.5, 6]])
    assert asyncio.run(Store(tmp_path, 1 << 20).put({"w": weights}))["w"].ref == WEIGHTS
    with safetensors.safe_open(tmp_path / "tensors" / f"{WEIGHTS[7:]}.safetensors", "numpy") as file:
        assert file.metadata() == {"lossd_format": "1"}
        np.testing.assert_array_equal(file.get_tensor("tensor"), weights, strict=True)


def test_a_later_format_is_refused_by_name(directory):
    path = directory / "tensors" / f"{WEIGHTS[7:]}.safetensors"
    safetensors.numpy.save_file({"tensor": np.ones(2)}, path, {"lossd_format": "2"})
    with pytest.raises(lossd.LossdError, match="format 2"):
        Store(directory, 1 << 20).get(WEIGHTS)
