"""Kernels on tensors that are already on the GPU, and that leave their gradients there, as the peers do."""

import asyncio
import functools
import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu.measure import Bench, Row, Step, autograd, error
from lossd.tensors import Ref
from lossd_service.engine import Engine, catalogue
from lossd_service.engine.devices.arrays import as_array
from lossd_service.engine.devices.cuda import Cuda
from lossd_service.engine.kernels.cache import Kernels
from lossd_service.engine.large.runner import Runner
from lossd_service.engine.linear.model import LinearModel
from lossd_service.engine.planning.plan import Plan, make_plan
from lossd_service.losses import LOSSES, Axes


def _plan(name: str, inputs: dict[str, Tensor]) -> tuple[Plan, dict[str, Tensor]]:
    """The plan of a mean with its gradient, and the kernel's numbers."""
    signature = tuple((key, as_array(it[:0].cpu()).dtype, tuple(it.shape)) for key, it in inputs.items())
    options = {key: it for key, it in LOSSES[name].traits.example.items() if key in LOSSES[name].options}
    plan, like = make_plan(name, True, signature, tuple(options.items())), next(iter(inputs.values()))
    numbers = plan.numbers | {"factor": 1 / math.prod(plan.layout.terms)}
    return plan, {key: like.new_tensor(it, dtype=torch.float64) for key, it in numbers.items()}


def _ours(kernels: Kernels, name: str, inputs: dict[str, Tensor], tile: int = 0) -> Step:
    """lossd's kernel for a loss and its gradient, on one block."""
    plan, numbers = _plan(name, inputs)
    given = {key: it.view(-1, tile) if tile else it for key, it in inputs.items()} | numbers

    def outputs() -> dict[str, Tensor]:
        gradients = {key: torch.empty_like(given[it.input]) for key, it in plan.outputs.items() if it.input}
        return gradients | {"sum": torch.empty_like(given["factor"])}

    kernel = kernels.find(plan.formula._replace(tile=tile), given | outputs(), large=True)
    kernels.wait()

    def step() -> Sequence[Tensor]:
        made = outputs()
        if kernel(given | made) == "eager":
            raise SystemExit(f"{name} did not compile")
        return made.pop("sum") * numbers["factor"], *made.values()

    return step


def cross_entropy(bench: Bench) -> Iterator[Row]:
    liger = bench.peer("liger_kernel.transformers", "LigerCrossEntropyLoss")
    kernels, copy, rows = Kernels(bench.cache), bench.copy_rate(), 16_384 // bench.shrink
    for classes in (32_000 // bench.shrink, 131_072 // bench.shrink):
        for dtype in (torch.bfloat16, torch.float32):
            case = f"cross-entropy {rows:,} × {classes:,} {str(dtype)[6:]}"
            target = torch.randint(classes, (rows,), device=bench.device)
            logits = torch.randn(rows, classes, device=bench.device, dtype=dtype)
            logits[torch.arange(0, rows, 2), target[::2]] = 30  # every other row is confident
            work = logits.clone()  # Liger writes over its input
            plain = functools.partial(F.cross_entropy, target=target)
            steps = {
                "lossd": _ours(kernels, "cross_entropy", {"logits": work, "target": target}),
                "torch eager": autograd(plain, work),
                "torch.compile": autograd(torch.compile(lambda z, f=plain: f(z), dynamic=False), work),
            }
            if liger:
                steps["Liger Kernel"] = autograd(functools.partial(liger(), target=target), work)
            last = functools.partial(F.cross_entropy, target=target[-64:], reduction="sum")
            exact = autograd(last, logits[-64:].double())()[1] / rows
            for who, step in steps.items():
                step()
                work.copy_(logits)
                (_, gradient), extra = bench.with_extra_memory(step)
                # Random and confident rows are judged apart, since the second have tiny gradients.
                worst = max(error(gradient[-64:][half::2], exact[half::2]) for half in (0, 1))
                del gradient
                ms = bench.milliseconds(step, functools.partial(work.copy_, logits))
                yield Row(case, who, ms, 2 * logits.nbytes / ms / copy, extra, worst)


def elementwise(bench: Bench) -> Iterator[Row]:
    kernels, copy, size = Kernels(bench.cache), bench.copy_rate(), (1 << 28) // bench.shrink**2
    usual = ["mse", "binary_cross_entropy", "tweedie"]  # these first, in case the time runs out
    for name in dict.fromkeys(usual + catalogue.names() * bench.is_real):
        traits, form = LOSSES[name].traits, LOSSES[name].forms[0]
        if form.axes is not Axes.TERM or not form.outputs or traits.finish or traits.coupled:
            continue
        inputs = {key: form.inputs[key].draw(torch.randn(size, device=bench.device)) for key in form.required}
        step = _ours(kernels, name, inputs, Cuda.tile_terms)
        (_, gradient, *others), extra = bench.with_extra_memory(step)
        plan, numbers = _plan(name, exact := {key: it[-4096:].double() for key, it in inputs.items()})
        expected = torch.empty_like(exact[form.first])
        plan.formula(exact | numbers | {f"gradients.{form.first}": expected})
        moved, ms = (len(inputs) + 1 + len(others)) * 4 * size, bench.milliseconds(step)
        worst = error(gradient.view(-1)[-4096:], expected * 4096 / size)
        yield Row(f"{name}, {size:,} float32", "lossd", ms, moved / ms / copy, extra, worst)


class _LeftOnDevice(LinearModel):
    def finish(self) -> float:
        return 0.0


def output_layer(bench: Bench) -> Iterator[Row]:
    tokens, width, classes = (length // bench.shrink for length in (8192, 4096, 128_256))
    target = torch.randint(classes, (tokens,), device=bench.device)
    layer = (torch.randn(classes, width, device=bench.device) * 0.03).bfloat16()
    hidden = torch.randn(tokens, width, device=bench.device)
    hidden[::2] += 5 * layer[target[::2]]  # every other token is confident
    hidden = hidden.bfloat16()

    def plain(x: Tensor, w: Tensor) -> Tensor:
        return F.cross_entropy(x @ w.T, target)

    stored: dict[str, np.ndarray] = {"sha256:x": as_array(hidden.cpu()), "sha256:w": as_array(layer.cpu())}
    call = {"features": Ref("sha256:x"), "coefficients": Ref("sha256:w"), "target": target.cpu().numpy()}

    async def start() -> Engine:
        store = SimpleNamespace(open=lambda ref: (stored[ref], None))
        return Engine(bench.device, 1, store, bench.cache, max_reply_size=2 << 30)

    async def ours() -> Sequence[Tensor]:
        job = engine.prepare("cross_entropy", True, call, {"wrt": "features,coefficients"})
        runner = await Runner.start(job, engine.gpu or engine.cpu, engine._runtime, _LeftOnDevice)
        value, totals = (await runner.run()).value, runner.source._gradients._totals
        return torch.tensor(value), totals["features"], totals["coefficients"]

    loop = asyncio.new_event_loop()
    engine = loop.run_until_complete(start())
    steps = {
        "lossd": lambda: loop.run_until_complete(ours()),
        "torch eager": autograd(plain, hidden, layer),
        "torch.compile": autograd(torch.compile(plain, dynamic=False), hidden, layer),
    }
    if liger := bench.peer("liger_kernel.transformers", "LigerFusedLinearCrossEntropyLoss"):
        steps["Liger Kernel"] = autograd(lambda x, w: liger()(w, x, target), hidden, layer)
    if cut := bench.peer("cut_cross_entropy", "linear_cross_entropy"):
        steps["Cut Cross-Entropy"] = autograd(lambda x, w: cut(x, w, target), hidden, layer)
    exact = autograd(plain, hidden.double(), layer.double())()
    for who, step in steps.items():
        step()
        engine.kernels.wait()
        results, extra = bench.with_extra_memory(step)
        worst = max(error(*pair) for pair in zip(results[1:], exact[1:], strict=True))
        worst = max(worst, error(results[1][::2], exact[1][::2]))
        del results
        # lossd's step returns once its own streams are done, so the marks on this one enclose it.
        ms = bench.milliseconds(step)
        yield Row(f"output layer {tokens:,} × {width:,} × {classes:,} bfloat16", who, ms, None, extra, worst)
    engine.close()
