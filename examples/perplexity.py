"""distilgpt2's perplexity from its hidden states and a stored output layer. The logits never exist.

python examples/perplexity.py [URL]     # with no URL, on a private server
"""

import math
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lossd

MODEL = "distilbert/distilgpt2"
PARAGRAPHS = Path(__file__).with_name("page.txt").read_text(encoding="utf-8").strip().split("\n\n")
IGNORED = -100  # the default `ignore_index`


@torch.no_grad()
def main(url: str | None = None) -> None:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token

    def batches() -> Iterator[dict[str, torch.Tensor]]:
        for start, end in pairwise([0, 1, 5, len(PARAGRAPHS)]):
            padded = tokenizer(PARAGRAPHS[start:end], padding=True, return_tensors="pt")
            hidden = model.transformer(**padded).last_hidden_state
            labels = padded.input_ids.masked_fill(padded.attention_mask == 0, IGNORED)
            # The state at position i predicts token i + 1. transformers shifts the labels inside the model;
            # lossd pairs row i with label i, so shift them here.
            yield {"features": hidden[:, :-1], "target": labels[:, 1:]}

    with lossd.Client(url) if url else lossd.local() as client:
        output_layer = client.put(model.lm_head.weight)  # 50,257 × 768, sent once
        result = client.evaluate("cross_entropy", batches(), coefficients=output_layer)
        client.delete(output_layer)
    perplexity = math.exp(result.value)
    print(f"lossd:        perplexity {perplexity:.4f} over {result.count:.0f} tokens")

    # One paragraph at a time, with no padding. Each mean must be weighted by its number of tokens.
    texts = [tokenizer(paragraph, return_tensors="pt").input_ids for paragraph in PARAGRAPHS]
    total = sum(model(tokens, labels=tokens).loss.item() * (tokens.numel() - 1) for tokens in texts)
    count = sum(tokens.numel() - 1 for tokens in texts)
    print(f"transformers: perplexity {math.exp(total / count):.4f} over {count} tokens")
    assert result.count == count and math.isclose(perplexity, math.exp(total / count), rel_tol=1e-4)


if __name__ == "__main__":
    main(*sys.argv[1:])
