"""The job that every peer serves: mean cross-entropy and its gradient, per request."""

import numpy as np
import torch
import torch.nn.functional as F

torch.set_num_threads(1)


def evaluate(requests: list[tuple[np.ndarray, np.ndarray]]) -> list[tuple[float, np.ndarray]]:
    """One autograd pass over all (logits, target) requests, which share a class count."""
    sizes = [len(target) for _, target in requests]
    alone = len(requests) == 1
    logits = requests[0][0] if alone else np.concatenate([x for x, _ in requests])
    target = requests[0][1] if alone else np.concatenate([y for _, y in requests])
    leaf = torch.from_numpy(logits).requires_grad_()
    terms = F.cross_entropy(leaf, torch.from_numpy(target), reduction="none")
    scale = np.repeat(1 / np.array(sizes, logits.dtype), sizes)
    terms.backward(torch.from_numpy(scale))
    starts = np.cumsum([0, *sizes[:-1]])
    values = np.add.reduceat(terms.detach().numpy() * scale, starts)
    return list(zip(values.tolist(), np.split(leaf.grad.numpy(), starts[1:]), strict=True))
