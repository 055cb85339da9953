"""Prepares the calls, runs each step and writes the results."""

import argparse
import asyncio
import json
import math
import random
import sys
import time
from collections import Counter
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from importlib.util import find_spec
from typing import Any

from lossd import AsyncClient
from lossd.cli.bench import report
from lossd.cli.bench.arguments import Part
from lossd.cli.bench.inputs import draw_call
from lossd.cli.bench.load import UNSENT, Load, Tally
from lossd.cli.bench.probe import Probe
from lossd.cli.terminal import CommandError
from lossd.errors import Unavailable
from lossd.report.text import printable
from lossd.tensors import DTYPES

_SHAPE, _CLIENTS, _CALLERS = (32, 10), 4, 64
_VARIANTS = 16  # different inputs for each part, so that a reply sent to the wrong caller shows
_VARIANT_ELEMENTS = 8 << 20
_MAX_ELEMENTS = 1 << 30
_TURNS = 10_000  # calls before the mix repeats


def bench(args: argparse.Namespace) -> int:
    _check_outputs(args)
    _check_flags(args)
    args.clients = args.clients or _CLIENTS
    args.mix = [part._replace(shape=part.shape or args.shape or _SHAPE) for part in args.mix]
    title = ", ".join(f"{part.loss} {'x'.join(map(str, part.shape))}" for part in args.mix)
    title = printable(f"{title}; {args.dtype}, {'value only' if args.value_only else 'with gradients'}")
    steps = asyncio.run(_run(args))

    print(f"{title}\n{report.text(steps)}")
    if args.json:
        settings = {"mix": [part._asdict() for part in args.mix], "options": dict(args.option)}
        settings |= {name: getattr(args, name) for name in ("dtype", "value_only", "clients")}
        args.json.write_text(
            json.dumps({**settings, "steps": list(map(report.record, steps))}, indent=2) + "\n"
        )
    answered = any(step.tally.latencies for step in steps)
    if args.plot and answered:
        report.plot(steps, title, args.plot)
    faults = {code for step in steps for code in step.tally.failures} - {Unavailable.code, UNSENT}
    return 1 if faults or not answered else 0


def _check_flags(args: argparse.Namespace) -> None:
    """Refuses what would have no effect."""
    if args.shape and all(part.shape for part in args.mix):
        raise CommandError("--shape is for a loss with no shape of its own, and each here has one")
    if not args.rate and (args.clients or 0) > (callers := max(args.callers or [_CALLERS])):
        raise CommandError(f"--clients {args.clients} needs as many --callers, not {callers}")
    for name, count in Counter(name for name, _ in args.option).items():
        if count > 1:
            raise CommandError(f"--option {name} is given {count} times")


def _check_outputs(args: argparse.Namespace) -> None:
    """Now, and not once the load has run."""
    for path in filter(None, (args.json, args.plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise CommandError(f"cannot write {path}: name a file in a folder that exists")
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CommandError(f"--plot needs a name that ends in .png, .svg or .pdf, not {args.plot}")
    if args.plot and not find_spec("matplotlib"):
        raise CommandError("--plot needs matplotlib: run `pip install matplotlib`")


async def _run(args: argparse.Namespace) -> list[report.Step]:
    async with AsyncExitStack() as stack:
        clients = []
        for _ in range(args.clients):
            client = AsyncClient(args.url, api_key=args.api_key, timeout=args.timeout, retries=0)
            clients.append(await stack.enter_async_context(client))
        probes = await _mix(clients[0], args)
        for client in clients:
            await probes[0].send(client)  # to connect

        steps = []
        kind, amounts = ("rate", args.rate) if args.rate else ("callers", args.callers or [_CALLERS])
        for amount in amounts:
            load = Load(clients, probes, args.duration)
            running = load.at_rate(amount) if args.rate else load.by_callers(amount)
            await _with_progress(running, load.tally, f"{kind} {amount:,.10g}", args.duration)
            steps.append(report.Step(kind, amount, load.tally))
        return steps


async def _mix(client: AsyncClient, args: argparse.Namespace) -> list[Probe]:
    """The calls in the order in which they will be sent."""
    catalogue = {description["name"]: description for description in await client.losses()}
    total = sum(part.weight for part in args.mix)
    turns: list[Probe] = []
    for part in args.mix:
        if part.loss not in catalogue:
            await client.loss(part.loss)  # the server's refusal names the nearest losses
            raise CommandError(f"{part.loss} is not in the catalogue: see `lossd losses`")
        variants = await _variants(client, catalogue[part.loss], part, args)
        turns += random.choices(variants, k=math.ceil(_TURNS * part.weight / total))
    random.shuffle(turns)
    return turns


async def _variants(
    client: AsyncClient, description: dict[str, Any], part: Part, args: argparse.Namespace
) -> list[Probe]:
    assert part.shape
    elements = math.prod(part.shape)
    if elements > _MAX_ELEMENTS:
        raise CommandError(f"the shape {part.shape} has more than {_MAX_ELEMENTS:,} elements")
    gradient = description["differentiable"] and not args.value_only
    probes = []
    for _ in range(min(_VARIANTS, math.ceil(_VARIANT_ELEMENTS / elements))):
        probe = Probe(
            part.loss, gradient, draw_call(description, part.shape, DTYPES[args.dtype], dict(args.option))
        )
        probes.append(probe.expect(await probe.send(client)))
    return probes


async def _with_progress(
    running: Coroutine[Any, Any, Tally], tally: Tally, label: str, seconds: float
) -> None:
    """One line that updates on a terminal; in a log, a line every ten seconds."""
    task, start = asyncio.ensure_future(running), time.perf_counter()
    live = sys.stderr.isatty()
    while (await asyncio.wait([task], timeout=0.5 if live else 10))[1]:
        elapsed = time.perf_counter() - start
        line = f"{label}: {elapsed:.0f} of {seconds:g} s, {len(tally.latencies) / elapsed:,.0f} calls/s"
        line += f", {tally.failures.total():,} failed"
        print(f"\r{line}\033[K" if live else line, end="" if live else "\n", file=sys.stderr, flush=True)
    if live:
        print("\r\033[K", end="", file=sys.stderr, flush=True)
    task.result()
