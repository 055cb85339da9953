"""A local Ray cluster that runs deploy/ray/serve.yaml, cut off from every network.

Ray listens on all addresses, and probes cloud metadata services and a public DNS server. So it is started
only inside a network namespace that has nothing but loopback.
"""

import os
import secrets
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

from benchmarks.harness import Server, running, wait_until

# The processes get a namespace too, so that none can outlive the command.
ISOLATED = "unshare --map-root-user --net --pid --fork --kill-child --mount-proc".split()  # noqa: SIM905
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]

_CONFIG = Path(__file__).parents[1] / "deploy/ray/serve.yaml"
_PROGRAMS = Path(sys.executable).parent
_METRICS_PORT = 8080
_TOKEN = secrets.token_hex()  # Ray's own, between the parts of this cluster
_PATIENCE = 300


def is_isolated() -> bool:
    return set(psutil.net_if_addrs()) == {"lo"}


@dataclass(frozen=True)
class Cluster(Server):
    def replicas(self) -> list[psutil.Process]:
        found = []
        for child in self.process.children(recursive=True):
            with suppress(psutil.Error):
                if "".join(child.cmdline()).startswith("ray::ServeReplica"):
                    found.append(child)
        return found


@contextmanager
def ray_cluster(args: dict[str, Any], autoscaling: dict[str, Any]) -> Iterator[Cluster]:
    """lossd with these arguments and a temporary store, once it serves."""
    if not is_isolated():
        raise SystemExit("Ray is started only in a network namespace that has nothing but loopback")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        config = yaml.safe_load(_CONFIG.read_text())
        (application,) = config["applications"]
        application["args"] = {"data-dir": f"{folder}/data", **args}
        application["deployments"][0]["autoscaling_config"] |= autoscaling
        Path(folder, "serve.yaml").write_text(yaml.safe_dump(config))

        start = "start --head --block --num-cpus 4 --include-dashboard false --disable-usage-stats"
        start += f" --object-store-memory {1 << 30} --metrics-export-port {_METRICS_PORT} --temp-dir {folder}"
        variables = {"RAY_ADDRESS": "127.0.0.1:6379", "RAY_AUTH_TOKEN": _TOKEN}
        quiet = {"stdout": sys.stderr, "env": os.environ | variables}
        with running([_PROGRAMS / "ray", *start.split()], **quiet) as head:
            wait_until(exported_metrics, head, _PATIENCE)
            with running([_PROGRAMS / "serve", "run", f"{folder}/serve.yaml"], **quiet) as deployer:
                cluster = Cluster(head, config["http_options"]["port"], config["grpc_options"]["port"])
                wait_until(
                    lambda: urllib.request.urlopen(f"{cluster.http}/readyz").close(), deployer, _PATIENCE
                )
                yield cluster


def exported_metrics() -> str:
    headers = {"Authorization": f"Bearer {_TOKEN}"}
    request = urllib.request.Request(f"http://127.0.0.1:{_METRICS_PORT}/metrics", headers=headers)
    with urllib.request.urlopen(request, timeout=_PATIENCE) as reply:
        return reply.read().decode()
