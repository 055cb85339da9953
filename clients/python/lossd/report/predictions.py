"""What `auc` and `calibration_error` keep of each row: a probability or a logit, a label and a weight."""

from collections.abc import Collection
from typing import Any

import numpy as np

from lossd.errors import InvalidArgument, place

MEASURES = ("auc", "calibration_error")


def prediction_columns(
    measures: Collection[str],
    target: Any,
    probabilities: Any = None,
    logits: Any = None,
    sample_weight: Any = None,
    ignore_index: int = -100,
) -> dict[str, np.ndarray]:
    """The positive class's score and whether it came true, or with more than two classes the top class's.

    A score is kept as it was sent, since turning one kind into the other would tie scores that differ.
    """
    measure = min(measures)
    if target is None or (probabilities is None and logits is None):
        field = "target" if target is None else "probabilities"
        raise InvalidArgument(f"{measure} needs `target`, and `probabilities` or `logits`", field)
    field, scores = ("logits", logits) if probabilities is None else ("probabilities", probabilities)
    scores = _by_row(scores, field, measure)
    if scores.ndim == 2 and scores.shape[1] > 2 and "auc" in measures:
        raise InvalidArgument(f"auc is for binary models, but {field} has {scores.shape[1]} classes", field)
    labels = _by_row(target, "target", measure)
    weights = None if sample_weight is None else _weights(sample_weight, len(scores), measure)
    if labels.shape != scores.shape[:1] and labels.shape != scores.shape:
        shapes = f"target has shape {list(labels.shape)} and {field} {list(scores.shape)}"
        raise InvalidArgument(f"{measure} needs one label for each row, but {shapes}", "target")
    if scores.ndim == 2 and labels.ndim == 1 and (ignored := labels == ignore_index).any():
        weights = np.where(ignored, 0.0, 1.0 if weights is None else weights)
    skipped = None if weights is None or weights.all() else weights == 0

    if field == "logits":
        _require(scores == scores, skipped, field, scores, "a number")
    else:
        rule = "between 0 and 1 (send raw scores as `logits`)"
        _require((scores >= 0) & (scores <= 1), skipped, field, scores, rule)
    kind = "logit" if field == "logits" else "probability"
    if scores.ndim == 2:
        kind, scores, labels = _of_classes(kind, scores, _class_labels(labels, scores, skipped), skipped)
    elif "auc" in measures:
        _require((labels == 0) | (np.abs(labels) == 1), skipped, "target", labels, "1, or 0 or -1, for auc")
    else:
        _require(
            ((labels >= 0) & (labels <= 1)) | (labels == -1), skipped, "target", labels, "between 0 and 1"
        )
    if skipped is not None:
        scores, labels = np.where(skipped, 0.0, scores), np.where(skipped, 0, labels)
    hard = (labels > 0).view(np.uint8)
    soft = "auc" not in measures and ((labels > 0) & (labels < 1)).any()
    columns = {kind: scores, "label": np.maximum(labels, 0).astype(np.float32) if soft else hard}
    return columns if weights is None else {**columns, "weight": weights}


def _by_row(values: Any, field: str, measure: str) -> np.ndarray:
    array = np.atleast_1d(np.asarray(values, np.float64))
    if array.ndim > 1 and array.shape[-1] == 1:
        array = array[..., 0]
    if array.ndim > 2 or (array.ndim == 2 and array.shape[1] == 0):
        shape = f"{field} has shape {list(array.shape)}"
        raise InvalidArgument(f"{measure} needs one prediction for each row, but {shape}", field)
    return array


def _weights(sample_weight: Any, rows: int, measure: str) -> np.ndarray:
    weights = _by_row(sample_weight, "sample_weight", measure)
    if np.ndim(sample_weight) == 0:
        weights = weights.repeat(rows)
    if weights.shape != (rows,):
        shape = f"sample_weight has shape {list(weights.shape)}"
        raise InvalidArgument(
            f"{measure} needs a weight for each of {rows:,} rows, but {shape}", "sample_weight"
        )
    _require((weights >= 0) & (weights < np.inf), None, "sample_weight", weights, "finite and at least 0")
    return weights


def _class_labels(labels: np.ndarray, scores: np.ndarray, skipped: np.ndarray | None) -> np.ndarray:
    if labels.ndim == 2:
        one_hot = ((labels == 1).sum(1) == 1) & ((labels != 0).sum(1) == 1)
        _require_rows(one_hot, skipped, "target", "must mark exactly one class: send one label for each row")
        return labels.argmax(1)
    valid = (labels >= 0) & (labels < scores.shape[1]) & (np.floor(labels) == labels)
    _require(valid, skipped, "target", labels, f"a class's index, from 0 to {scores.shape[1] - 1}")
    return labels


@np.errstate(invalid="ignore", over="ignore")
def _of_classes(
    kind: str, scores: np.ndarray, labels: np.ndarray, skipped: np.ndarray | None
) -> tuple[str, np.ndarray, np.ndarray]:
    top = scores.max(1)
    if kind == "probability":
        fault = "does not sum to 1 within 0.05 (send raw scores as `logits`)"
        _require_rows(np.abs(scores.sum(1) - 1) <= 0.0500001, skipped, "probabilities", fault)
    else:
        decided = np.isfinite(top) | ((scores == np.inf).sum(1) == 1)
        _require_rows(decided, skipped, "logits", "gives no probabilities: its infinities cancel")
    if scores.shape[1] == 2:
        return kind, scores[:, 1] - scores[:, 0] if kind == "logit" else scores[:, 1].copy(), labels
    if kind == "logit":
        top = np.where(top == np.inf, 1.0, 1 / np.exp(scores - top[:, None]).sum(1))
    return "probability", top, scores.argmax(1) == labels


def _first_fault(valid: np.ndarray, skipped: np.ndarray | None) -> tuple[int, ...] | None:
    if skipped is not None:
        valid = valid | (skipped if valid.ndim == 1 else skipped[:, None])
    return None if valid.all() else tuple(map(int, np.unravel_index(valid.argmin(), valid.shape)))


def _require(
    valid: np.ndarray, skipped: np.ndarray | None, field: str, values: np.ndarray, rule: str
) -> None:
    if index := _first_fault(valid, skipped):
        value = "NaN" if np.isnan(values[index]) else f"{values[index]:.12g}"
        raise InvalidArgument(f"{place(field, index)} is {value}, but it must be {rule}", field, index)


def _require_rows(valid: np.ndarray, skipped: np.ndarray | None, field: str, fault: str) -> None:
    if index := _first_fault(valid, skipped):
        raise InvalidArgument(f"{place(field, index)} {fault}", field, index)
