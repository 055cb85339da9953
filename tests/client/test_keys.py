"""A key reaches the copies that need it, and nothing that is saved or shown."""

import copy
import io
import multiprocessing
import pickle

import pytest
import torch

import lossd
from lossd import boosting
from lossd.torch import RemoteLoss

KEY = "a-long-secret"


@pytest.fixture(scope="module")
def guarded():
    with lossd.local(api_key=KEY, no_compile=True) as client:
        yield client


def test_no_pickle_or_repr_holds_it(guarded):
    saved = io.BytesIO()
    torch.save(torch.nn.Sequential(RemoteLoss(guarded, "mse")), saved)
    assert KEY.encode() not in saved.getvalue()
    asynchronous = lossd.AsyncClient(guarded.url, api_key=KEY)
    for holder in (
        guarded,
        asynchronous,
        boosting.xgboost_objective(guarded, "mse"),
        RemoteLoss(guarded, "mse"),
    ):
        assert KEY.encode() not in pickle.dumps(holder) and KEY not in repr(holder)


def test_a_loaded_copy_reads_the_environment_and_a_plain_copy_keeps_its_key(guarded, monkeypatch):
    monkeypatch.delenv("LOSSD_API_KEY", raising=False)
    for copied in (copy.copy(guarded), copy.deepcopy(guarded)):
        with copied:
            assert copied.losses()
    with pickle.loads(pickle.dumps(guarded)) as loaded, pytest.raises(lossd.Unauthenticated):
        loaded.losses()
    monkeypatch.setenv("LOSSD_API_KEY", KEY)
    with pickle.loads(pickle.dumps(guarded)) as loaded:
        assert loaded.losses()


def test_a_child_of_multiprocessing_gets_its_parents(guarded):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(lossd.Client.describe, (guarded, "mse"))["name"] == "mse"


@pytest.mark.parametrize(
    "url",
    [
        f"http://u:{KEY}@localhost",
        f"u:{KEY}@localhost",
        f"http://localhost?key={KEY}",
        f"http://localhost#{KEY}",
        f"grpc://localhost/{KEY}",
    ],
)
def test_a_url_with_a_key_is_refused_and_not_repeated(url):
    with pytest.raises(ValueError, match="URL") as raised:
        lossd.Client(url)
    assert KEY not in str(raised.value)


def test_certificates_without_tls_are_refused():
    with pytest.raises(ValueError, match="https://"):
        lossd.Client("http://localhost", ca_file="ca.pem")
