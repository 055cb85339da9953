"""Every form and option of every loss in float32 against float64, at the extremes and near a perfect fit."""

import pytest
from losses.calls import CASES
from losses.sweeps import FURTHER, sweep


@pytest.mark.parametrize("case", CASES + FURTHER, ids=str)
def test_float32_agrees_with_float64(engine, case):
    sweep(engine, engine, case, rows=128 if case.loss.traits.coupled else 1024)
