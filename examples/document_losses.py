"""distilgpt2's loss on each document, kept in a run. It is fed hidden states, so the logits never exist.

python examples/document_losses.py [URL]     # with no URL, on a private server
"""

import math
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lossd

MODEL = "distilbert/distilgpt2"
DOCUMENTS = Path(__file__).with_name("page.txt").read_text(encoding="utf-8").strip().split("\n\n")
IGNORED = -100  # the default `ignore_index`
BATCH = 3


@torch.no_grad()
def main(url: str | None = None) -> None:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token

    with lossd.Client(url) if url else lossd.local() as client:
        output_layer = client.put(model.lm_head.weight)
        run = client.run(MODEL, ["cross_entropy"])
        for start in range(0, len(DOCUMENTS), BATCH):
            # As a distributed sampler does, this fills the last batch up with documents that it has sent.
            ids = [number % len(DOCUMENTS) for number in range(start, start + BATCH)]
            padded = tokenizer([DOCUMENTS[number] for number in ids], padding=True, return_tensors="pt")
            hidden = model.transformer(**padded).last_hidden_state
            labels = padded.input_ids.masked_fill(padded.attention_mask == 0, IGNORED)
            run.add(ids, features=hidden[:, :-1], coefficients=output_layer, target=labels[:, 1:])
        report, rows = run.report(), run.worst(len(DOCUMENTS))
        run.delete()
        client.delete(output_layer)

    whole = report["slices"][0]["losses"]["cross_entropy"]
    low, high = map(math.exp, whole["interval"])
    print(
        f"perplexity {math.exp(whole['value']):.1f} ({low:.1f} to {high:.1f}) on {report['rows']} documents"
    )
    assert len(rows) == len(DOCUMENTS)
    for row in rows:
        tokens = tokenizer(DOCUMENTS[row["id"]], return_tensors="pt").input_ids
        expected = model(tokens, labels=tokens).loss.item()
        print(f"{row['value']:.4f} (transformers: {expected:.4f})  {DOCUMENTS[row['id']][:60]}…")
        assert row["count"] == tokens.numel() - 1 and math.isclose(row["value"], expected, rel_tol=1e-4)


if __name__ == "__main__":
    main(*sys.argv[1:])
