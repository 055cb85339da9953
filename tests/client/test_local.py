import subprocess
import sys
import time

import psutil
import pytest

import lossd


def test_a_private_server_ignores_the_users_own_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for name, value in {"URL": "http://127.0.0.1:1", "API_KEY": "k", "DATA_DIR": tmp_path / "own"}.items():
        monkeypatch.setenv(f"LOSSD_{name}", str(value))
    before = set(psutil.Process().children(recursive=True))
    with lossd.local("grpc", no_compile=True) as client:
        assert client.loss("l1_penalty", coefficients=client.put([1, -2])).value == 3
        started = set(psutil.Process().children(recursive=True)) - before
    assert started and not any(process.is_running() for process in started)
    assert list(tmp_path.iterdir()) == []


def test_the_server_ends_when_its_owner_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    program = "import lossd; client = lossd.local(no_compile=True); input('up\\n')"
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        assert owner.stdout.readline() == b"up\n"
        started = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert started
    deadline = time.monotonic() + 120
    while any(map(is_alive, started)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_server_that_cannot_start_says_why():
    with pytest.raises(lossd.Unavailable, match="--workers"):
        lossd.local(workers=0)
