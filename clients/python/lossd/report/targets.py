"""A fingerprint of each row's target, which shows when one id stands for two examples."""

import math
from typing import Any

import numpy as np

_STEP = np.uint64(0x9E3779B97F4A7C15)
_ODD = np.uint64(0xD6E8FEB86659FD93)
_HALF = np.uint64(32)
_BLOCK = 1 << 16  # values at a time, so that the scratch stays in the cache


def counted_targets(
    target: np.ndarray,
    sample_weight: Any = None,
    ignore_index: int | None = None,
    lengths: Any = None,
    axis: int | None = None,
) -> np.ndarray | None:
    """Which of the target's values count, or None if all do. `axis` is the target's class axis, if any."""
    counted = None
    if sample_weight is not None:
        weighs = np.asarray(sample_weight) != 0
        if axis is not None and axis % target.ndim < weighs.ndim < target.ndim:
            weighs = np.expand_dims(weighs, axis % target.ndim)
        counted = _spread(weighs, target.shape)
    if ignore_index is not None:
        counted = target != ignore_index if counted is None else counted & (target != ignore_index)
    if lengths is not None:
        within = np.arange(target.shape[-1]) < np.reshape(lengths, (-1, 1))
        counted = within if counted is None else counted & within
    return counted


def fingerprints(target: np.ndarray, counted: np.ndarray | None = None) -> np.ndarray:
    """A hash of the values that count in each row, in their order, and 0 for a row that has none.

    Whole numbers enter exactly and others as float32, so neither types nor padding change it.
    """
    shape = (len(target), math.prod(target.shape[1:]))
    rows = target.reshape(shape)
    if counted is not None:
        counted = _spread(counted, target.shape).reshape(shape)
    hashes = np.empty(len(rows), np.uint64)
    step = max(1, _BLOCK // max(1, shape[1]))
    for start in range(0, len(rows), step):
        block = slice(start, start + step)
        if counted is None:
            places = np.arange(1, shape[1] + 1, dtype=np.uint64)
        else:
            places = counted[block].cumsum(1, dtype=np.uint64)
        mixed = scrambled(_bits(rows[block]) + places * _STEP)
        if counted is not None:
            mixed *= counted[block]
        hashes[block] = mixed[:, 0] if shape[1] == 1 else mixed.sum(1)
    return hashes


def scrambled(words: np.ndarray) -> np.ndarray:
    """A one-to-one hash of 64-bit words, in place. Stored fingerprints depend on it."""
    for _ in range(2):
        words ^= words >> _HALF
        words *= _ODD
    words ^= words >> _HALF
    return words


def _spread(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A mask over leading axes, give or take a trailing axis of length 1, for every value."""
    return np.broadcast_to(mask.reshape((mask.shape + (1,) * len(shape))[: len(shape)]), shape)


def _bits(values: np.ndarray) -> np.ndarray:
    """A whole number's own bits, and for any other the bits of its float32."""
    if values.dtype.kind in "biu":
        return values.astype(np.uint64)
    with np.errstate(over="ignore", invalid="ignore"):
        exact = values.astype(np.float64, copy=False)
        integers = exact.astype(np.int64)
        whole = integers == exact
        if whole.all():
            return integers.view(np.uint64)
        rounded = np.where(whole, exact, exact.astype(np.float32))
        integers = rounded.astype(np.int64)
        return np.where(integers == rounded, integers, rounded.view(np.int64)).view(np.uint64)
