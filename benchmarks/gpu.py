"""lossd's GPU path beside torch eager, torch.compile, Liger Kernel and Cut Cross-Entropy.

    pip install liger-kernel cut-cross-entropy && python -m benchmarks.gpu

Kernels and the output layer are timed on tensors that are already on the GPU, and leave their
gradients there, as the peers do. The objective and the small calls go through a server and a client.
Extra memory is the peak beyond the inputs and the gradients. Errors are against float64.
"""

import argparse
import asyncio
import functools
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from lossd_service.engine.running.linear import Linear
from torch import Tensor

import lossd
from benchmarks import harness
from benchmarks.harness import WrongReply, figure, progress
from lossd.tensors import Ref
from lossd_service.engine import Engine, catalogue
from lossd_service.engine.devices.arrays import as_array
from lossd_service.engine.devices.cuda import Cuda
from lossd_service.engine.kernels.cache import Kernels
from lossd_service.engine.planning.plan import make_plan
from lossd_service.losses import LOSSES, Axes

Step = Callable[[], Sequence[Tensor]]  # the value, then the gradients


class Row(NamedTuple):
    case: str
    who: str
    ms: float
    moved: int = 0  # bytes that one read and one write come to
    extra: int | None = None
    error: float | None = None


def milliseconds(step: Callable[[], object], before: Callable[[], object] = int, runs: int = 12) -> float:
    marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs + 2)]
    for start, end in marks:
        before()
        start.record()
        step()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in marks[2:])


def extra_memory(step: Step) -> tuple[Sequence[Tensor], int]:
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, results = torch.cuda.memory_allocated(), step()
    peak = torch.cuda.max_memory_allocated()
    return results, max(peak - before - sum(it.nbytes for it in results), 0)


def error(got: Tensor, exact: Tensor) -> float:
    return ((got.double() - exact).norm() / exact.norm()).item()


def autograd(function: Callable[..., Tensor], *leaves: Tensor) -> Step:
    def step() -> Sequence[Tensor]:
        fresh = [leaf.detach().requires_grad_() for leaf in leaves]
        value = function(*fresh)
        return value.detach(), *torch.autograd.grad(value, fresh)

    return step


def kernel_step(kernels: Kernels, name: str, inputs: dict[str, Tensor], tile: int = 0) -> Step:
    """lossd's kernel for a loss and its gradient, on one block. Its build starts now."""
    signature = tuple((key, as_array(it[:0].cpu()).dtype, tuple(it.shape)) for key, it in inputs.items())
    plan = make_plan(name, True, signature, ())
    numbers = plan.numbers | {"factor": plan.factor(math.prod(plan.layout.terms))}
    given = {key: it.view(-1, tile) if tile else it for key, it in inputs.items()}
    given |= {key: torch.tensor(it, dtype=torch.float64, device="cuda") for key, it in numbers.items()}

    def outputs() -> dict[str, Tensor]:
        gradients = {key: torch.empty_like(given[it.input]) for key, it in plan.derivatives.items()}
        return gradients | {"sum": torch.empty_like(given["factor"])}

    kernel = kernels.find(plan.formula._replace(tile=tile), given | outputs(), large=True)

    def step() -> Sequence[Tensor]:
        made = outputs()
        if kernel(given | made) == "eager":
            raise SystemExit(f"{name} did not compile")
        return made.pop("sum") * numbers["factor"], *made.values()

    return step


def cross_entropy(cache: Path) -> Iterator[Row]:
    from liger_kernel.transformers import LigerCrossEntropyLoss

    kernels, rows, judged = Kernels(cache / "softmax", 1), 16_384, 256
    for classes in (32_000, 131_072):
        for dtype in (torch.bfloat16, torch.float32):
            case = f"cross-entropy 16,384 × {classes:,} {str(dtype)[6:]}"
            target = torch.randint(classes, (rows,), device="cuda")
            logits = torch.randn(rows, classes, device="cuda", dtype=dtype)
            logits[torch.arange(0, rows, 2), target[::2]] = 30  # every other row is confident
            work = logits.clone()  # Liger writes over its input
            ours = kernel_step(kernels, "cross_entropy", {"logits": work, "target": target})
            kernels.wait()
            plain = functools.partial(F.cross_entropy, target=target)
            steps = {
                "lossd": ours,
                "torch eager": autograd(plain, work),
                "torch.compile": autograd(
                    torch.compile(lambda z, plain=plain: plain(z), dynamic=False), work
                ),
                "Liger Kernel": autograd(functools.partial(LigerCrossEntropyLoss(), target=target), work),
            }
            last = functools.partial(F.cross_entropy, target=target[-judged:], reduction="sum")
            exact = autograd(last, logits[-judged:].double())()[1] / rows
            for who, step in steps.items():
                step()
                work.copy_(logits)
                (_, gradient), extra = extra_memory(step)
                # Random and confident rows are judged apart, since the second have tiny gradients.
                worst = max(error(gradient[-judged:][half::2], exact[half::2]) for half in (0, 1))
                del gradient
                ms = milliseconds(step, functools.partial(work.copy_, logits))
                yield Row(case, who, ms, 2 * logits.nbytes, extra, worst)


def elementwise(cache: Path, size: int = 1 << 28) -> Iterator[Row]:
    noise = [torch.randn(size, device="cuda") for _ in range(4)]
    forms = {name: LOSSES[name].forms[0] for name in catalogue.names()}
    forms = {name: form for name, form in forms.items() if form.axes is Axes.TERM and form.outputs}
    del forms["rmse"]  # the kernel of mse, after a pass for the value

    def prepare(name: str, length: int) -> tuple[Kernels, dict[str, Tensor], Step]:
        form, kernels = forms[name], Kernels(cache / name, 1)
        inputs = {
            key: form.inputs[key].draw(it[:length]) for key, it in zip(form.required, noise, strict=False)
        }
        return kernels, inputs, kernel_step(kernels, name, inputs, Cuda.tile_terms)

    with ThreadPoolExecutor(max(1, torch.get_num_threads())) as builders:
        list(builders.map(lambda name: prepare(name, 1 << 24)[0].wait(), forms))
    for name, form in forms.items():
        _, inputs, step = prepare(name, size)
        (_, gradient, *others), extra = extra_memory(step)
        plan = make_plan(name, True, tuple((key, np.dtype(float), (size,)) for key in inputs), ())
        exact = {key: it[-4096:].double() for key, it in inputs.items()}
        numbers = plan.numbers | {"factor": plan.factor(size)}
        exact |= {key: torch.tensor(it, dtype=torch.float64, device="cuda") for key, it in numbers.items()}
        exact[f"gradients.{form.first}"] = expected = torch.empty_like(exact[form.first])
        plan.formula(exact)
        moved, worst = (len(inputs) + 1 + len(others)) * 4 * size, error(gradient.view(-1)[-4096:], expected)
        yield Row(f"{name}, 2²⁸ float32", "lossd", milliseconds(step), moved, extra, worst)


class _LeftOnDevice(Linear):
    async def finish(self) -> float:
        return 0.0


def output_layer(cache: Path) -> Iterator[Row]:
    from cut_cross_entropy import linear_cross_entropy
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    tokens, width, classes = 8192, 4096, 128_256
    target = torch.randint(classes, (tokens,), device="cuda")
    layer = (torch.randn(classes, width, device="cuda") * 0.03).bfloat16()
    hidden = torch.randn(tokens, width, device="cuda")
    hidden[::2] += 5 * layer[target[::2]]  # every other token is confident
    hidden = hidden.bfloat16()

    def plain(x: Tensor, w: Tensor) -> Tensor:
        return F.cross_entropy(x @ w.T, target)

    store = {Ref("sha256:x"): as_array(hidden.cpu()), Ref("sha256:w"): as_array(layer.cpu())}
    call = {**dict(zip(("features", "coefficients"), store, strict=True)), "target": target.cpu().numpy()}

    async def start() -> Engine:
        return Engine("cuda", 1, store, cache / "softmax", max_reply_size=2 << 30)

    loop = asyncio.new_event_loop()
    engine = loop.run_until_complete(start())

    def ours() -> Sequence[Tensor]:
        job = engine.prepare("cross_entropy", True, call, {"wrt": "features,coefficients"})
        run = _LeftOnDevice(job, engine.gpu, engine._workshop)
        value = loop.run_until_complete(run.run()).value
        return torch.tensor(value), run.sums.totals["features"], run.sums.totals["coefficients"]

    ours()
    engine.kernels.wait()
    liger = LigerFusedLinearCrossEntropyLoss()
    steps = {
        "lossd": ours,
        "torch eager": autograd(plain, hidden, layer),
        "torch.compile": autograd(torch.compile(plain, dynamic=False), hidden, layer),
        "Liger Kernel": autograd(lambda x, w: liger(w, x, target), hidden, layer),
        "Cut Cross-Entropy": autograd(lambda x, w: linear_cross_entropy(x, w, target), hidden, layer),
    }
    exact = autograd(plain, hidden.double(), layer.double())()
    for who, step in steps.items():
        step()
        results, extra = extra_memory(step)
        worst = max(error(*pair) for pair in zip(results[1:], exact[1:], strict=True))
        worst = max(worst, error(results[1][::2], exact[1][::2]))
        del results
        seconds = harness.median_seconds(lambda step=step: (step(), torch.cuda.synchronize()))
        yield Row("output layer 8,192 × 4,096 × 128,256 bfloat16", who, seconds * 1e3, 0, extra, worst)
    engine.close()


def objective(cache: Path) -> Iterator[Row]:
    case, features = (
        "logistic objective 10,000,000 × 256 float32",
        torch.randn(10_000_000, 256, device="cuda"),
    )
    coefficients = torch.randn(256) / 16
    target = (features[:, 0] + torch.randn(len(features), device="cuda") > 0).float()

    def plain(dtype: torch.dtype, x: Tensor, y: Tensor) -> Sequence[Tensor]:
        step = autograd(
            lambda w: F.binary_cross_entropy_with_logits(x @ w, y), coefficients.to("cuda", dtype)
        )
        return [it.cpu() for it in step()]

    exact = plain(torch.float64, features.double(), target.double())[1]
    torch.cuda.empty_cache()
    step = functools.partial(plain, torch.float32, features, target)
    yield Row(
        case,
        "torch eager",
        harness.median_seconds(step) * 1e3,
        features.nbytes,
        None,
        error(step()[1], exact),
    )
    with harness.lossd_server("--kernel-cache", cache) as server, lossd.Client(server.http) as client:
        stored = {"features": client.put(features.cpu()), "target": client.put(target.cpu())}
        call = functools.partial(client.gradient, "logistic", coefficients=coefficients, **stored)
        deadline = time.monotonic() + 60
        while not server.blocks("triton") and time.monotonic() < deadline:
            call()
            time.sleep(0.5)
        worst = error(torch.as_tensor(call().gradients["coefficients"]), exact)
        yield Row(case, "lossd", harness.median_seconds(call) * 1e3, features.nbytes, None, worst)


def calls(cache: Path) -> Iterator[Row]:
    """The same calls to a server with the GPU and to one without, in turns."""
    random = np.random.default_rng()
    flags = ("--kernel-cache", cache, "--workers", 1, "--device")
    with harness.lossd_server(*flags, "auto") as auto, harness.lossd_server(*flags, "cpu") as cpu:
        servers = {"lossd, auto": auto, "lossd, cpu": cpu}
        clients = {who: lossd.Client(server.http) for who, server in servers.items()}
        for case, shape, batch in (
            ("a small call, 32 × 10", (32, 10), 1),
            ("256 small calls a request", (32, 10), 256),
            ("128 × 32,000 float32 sent and returned", (128, 32_000), 1),
        ):
            logits, target = (
                random.standard_normal(shape, np.float32),
                random.integers(shape[1], size=shape[0]),
            )
            exact = F.cross_entropy(torch.from_numpy(logits).double(), torch.from_numpy(target)).item()
            request = [lossd.Call("cross_entropy", gradient=True, logits=logits, target=target)] * batch

            def check(results: list[Any], exact: float = exact) -> None:
                if any(abs(result.value - exact) > 1e-5 * exact for result in results):
                    raise WrongReply(results[0])

            works = {who: functools.partial(client.batch, request) for who, client in clients.items()}
            for who, server in servers.items():
                harness.warm_until_compiled(
                    server, functools.partial(harness.median_seconds, works[who], 0.05), 60
                )
            harness.median_seconds(works["lossd, auto"], 4)  # time to try the GPU too
            rounds = [
                {who: harness.median_seconds(work, 0.3, check) for who, work in works.items()}
                for _ in range(5)
            ]
            for who in works:
                yield Row(case, who, statistics.median(one[who] for one in rounds) * 1e3)


def main() -> None:
    parts = {part.__name__: part for part in (cross_entropy, elementwise, output_layer, objective, calls)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--kernel-cache", type=Path, help="keep compiled kernels here")
    arguments = parser.parse_args()

    source = torch.randn(1 << 30, device="cuda")
    copy = 2 * source.nbytes / milliseconds(functools.partial(torch.empty_like(source).copy_, source)) / 1e6
    del source
    table = []
    with tempfile.TemporaryDirectory() as scratch:
        for part in arguments.parts:
            for row in parts[part](arguments.kernel_cache or Path(scratch)):
                progress(str(row))
                if row.who == "lossd" and not (row.error or 0) < 0.01:
                    raise WrongReply(row)
                rate = row.moved / row.ms / 1e6
                speed = [figure(rate), f"{rate / copy:.0%}"] if rate else ["", ""]
                extra = "" if row.extra is None else f"{row.extra / 1e6:,.0f}"
                table.append(
                    [
                        row.case,
                        row.who,
                        figure(row.ms),
                        *speed,
                        extra,
                        f"{row.error:.0e}" if row.error else "",
                    ]
                )
            torch.cuda.empty_cache()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; a copy moves {figure(copy)} GB/s\n")
    print(
        harness.markdown_table(
            ["case", "who", "ms", "GB/s", "of a copy", "extra MB", "gradient's error"], table
        )
    )


if __name__ == "__main__":
    main()
