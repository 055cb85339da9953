"""lossd's metrics through Ray's exporter. At /metrics, each scrape would meet another replica."""

import asyncio
from functools import cache

from prometheus_client.parser import text_string_to_metric_families
from ray.serve.metrics import Gauge

from lossd_service.api.gateway import Gateway
from lossd_service.server.metrics import Metrics

_EVERY_SECONDS = 5
_SUPERVISORS_OWN = {"lossd_workers", "lossd_worker_restarts", "lossd_resident_bytes"}


async def export(metrics: Metrics, gateway: Gateway) -> None:
    """Copies each series to a gauge, which Ray prefixes with `ray_` and labels with the replica."""
    gauge = cache(Gauge)
    while True:
        metrics.note_builds(gateway, 0)
        for family in text_string_to_metric_families(metrics.render(gateway).decode()):
            for name, labels, value, *_ in () if family.name in _SUPERVISORS_OWN else family.samples:
                gauge(name, family.documentation, tuple(labels)).set(value, labels)
            await asyncio.sleep(0)
        await asyncio.sleep(_EVERY_SECONDS)
