"""One loss's entry in each slice: which tallies of the influences it needs, and what it makes of them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from lossd.report import inference
from lossd.report.decision import LEAST_CLUSTERS
from lossd.report.estimators import Estimator, Influence
from lossd.report.variance import Series, Tally

_DIFFERENCE = "difference"


def series(loss: Hashable, influences: Sequence[Influence | None]) -> Series:
    """From the influences in the run and, if there is one, in the baseline."""
    sides = [influence for influence in influences if influence is not None]
    for side, influence in enumerate(sides):
        yield Tally("squares", (loss, side)), influence.values
        yield Tally("marked", (loss, side)), influence.counted
        for label, marks in enumerate(influence.classes):
            yield Tally("marked", (loss, side, label)), marks
    if len(sides) == 2:
        ours, theirs = sides
        difference = ours.values - theirs.values
        yield Tally("squares", (loss, _DIFFERENCE)), difference
        yield Tally("sum", (loss, _DIFFERENCE)), difference
        either = None if ours.counted is None or theirs.counted is None else ours.counted | theirs.counted
        yield Tally("marked", (loss, _DIFFERENCE)), either


def entries(
    loss: Hashable, sides: Sequence[Estimator], tallies: Mapping[Tally, np.ndarray], confidence: float
) -> list[dict[str, Any]]:
    """`tallies` gives zeros for what no row added to."""

    def estimate(which: Hashable, value: np.ndarray, noise: np.ndarray) -> inference.Estimate:
        squares, clusters = (tallies[Tally(kind, (loss, which))] for kind in ("squares", "marked"))
        return inference.estimate(value, squares, clusters, noise)

    described, fewest = [], []
    for side, estimator in enumerate(sides):
        own = estimate(side, estimator.value, estimator.noise)
        fields = {**inference.describe(own, confidence), **estimator.fields()}
        fewest.append(own.clusters)
        if estimator.has_error:
            fields["clusters"] = own.clusters.astype(int).tolist()
        if estimator.has_classes:
            fewest.append(np.minimum(*(tallies[Tally("marked", (loss, side, label))] for label in (0, 1))))
            fields["clusters_of_rarer_class"] = fewest[-1].astype(int).tolist()
        described.append(fields)
    if len(sides) == 1:
        return inference.records(described[0])

    ours, theirs = sides
    # Influences add to 0 but for the rounding of their value, so their sum gives back the digits lost to it.
    lost = tallies[Tally("sum", (loss, _DIFFERENCE))]
    value = ours.value - theirs.value + np.where(np.isfinite(lost) & (not ours.has_classes), lost, 0)
    noise = ours.noise + theirs.noise
    difference = estimate(_DIFFERENCE, value, noise)
    value[(difference.error == 0) & (np.abs(value) <= noise)] = 0
    p = inference.p_values(difference)
    enough = np.min(fewest, 0) >= LEAST_CLUSTERS
    verdicts = inference.verdicts(-value if ours.higher_is_better else value, p, enough, confidence)
    judged = {
        **inference.describe(difference, confidence),
        "p_value": inference.nullable(p),
        "verdict": verdicts,
    }
    paired = {"baseline": inference.records(described[1]), "difference": inference.records(judged)}
    return inference.records({**described[0], **paired})
