"""Get distilgpt2's loss and gradient from lossd, and compare them with transformers and torch.

lossd serve &
python examples/language_model_gradient.py [HTTP_URL GRPC_URL]
"""

import sys
import time
import urllib.request
from pathlib import Path

import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM, AutoTokenizer

import lossd

MODEL = "distilbert/distilgpt2"
TEXT = Path(__file__).with_name("page.txt").read_text(encoding="utf-8")


def blocks_by_path(http_url: str) -> dict[str, float]:
    """How many blocks of rows the server has run eagerly, compiled, and so on."""
    blocks = {"eager": 0.0}
    with urllib.request.urlopen(f"{http_url}/metrics") as reply:
        for family in text_string_to_metric_families(reply.read().decode()):
            for name, labels, value, *_ in family.samples:
                if name == "lossd_block_duration_seconds_count":
                    blocks[labels["path"]] = blocks.get(labels["path"], 0) + value
    return blocks


def compiled_gradient(
    client: lossd.Client, http_url: str, logits: torch.Tensor, target: torch.Tensor
) -> tuple[lossd.Result, float]:
    """A first large call is answered eagerly while its kernel is built. Repeat it until no block is eager."""
    give_up = time.monotonic() + 300
    while time.monotonic() < give_up:
        before, start = blocks_by_path(http_url), time.perf_counter()
        result = client.gradient("cross_entropy", logits=logits, target=target)
        seconds = time.perf_counter() - start
        time.sleep(2)
        after = blocks_by_path(http_url)
        if after["eager"] == before["eager"] and after != before:
            return result, seconds
    raise SystemExit("The server is not compiling. Is --no-compile set, or has it no C++ compiler?")


def main(http_url: str = "http://localhost:8000", grpc_url: str = "grpc://localhost:50051") -> None:
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    output = AutoModelForCausalLM.from_pretrained(MODEL)(tokens, labels=tokens)
    (expected,) = torch.autograd.grad(output.loss, output.logits)
    # Each position predicts the next token, so the last logits and the first token have no partner.
    logits, target, expected = output.logits[0, :-1], tokens[0, 1:], expected[0, :-1]
    print(f"{len(logits)} × {logits.shape[1]:,} logits; transformers' loss is {output.loss.item():.6f}")

    for url in (http_url, grpc_url):
        with lossd.Client(url) as client:
            result, seconds = compiled_gradient(client, http_url, logits, target)
        error = (result.gradients["logits"] - expected).abs().max() / expected.abs().max()
        print(
            f"{url}: compiled, {seconds * 1000:.0f} ms, loss {result.value:.6f}, gradient within {error:.0e}"
        )
        torch.testing.assert_close(result.value, output.loss.item(), rtol=1e-5, atol=0)
        assert error < 1e-4


if __name__ == "__main__":
    main(*sys.argv[1:])
