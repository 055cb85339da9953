"""Compiled kernels on the calls whose arithmetic is most at risk, in the forms that no other test builds."""

import known_answers
import numpy as np
import pytest
from losses.calls import FORMS
from losses.sweeps import FURTHER, near_a_fit, sweep

from lossd_service.losses import LOSSES

pytestmark = pytest.mark.compiled

AT_RISK = [
    case
    for case in FORMS
    if case.loss.traits.compiled and (case.loss.family in ("likelihood", "divergence") or "kl_" in case.name)
]


@pytest.mark.parametrize("case", AT_RISK + FURTHER, ids=str)
def test_float32_agrees_with_float64(case, compiling, eager):
    driver, fields = compiling(), near_a_fit(case, np.float32, 1024, 5) | {"sample_weight": np.ones(1024)}
    driver.full(case, fields)
    driver.engine.kernels.wait()
    driver.full(case, fields)
    assert driver.ran == {("compiled", "cpu")}
    sweep(driver, eager, case)


@pytest.mark.parametrize("vector", known_answers.params("faults"))
def test_known_answers(vector, compiling):
    driver, call = compiling(), (vector["loss"], known_answers.wants_gradient(vector), vector["request"])
    driver.together([call])
    driver.engine.kernels.wait()
    known_answers.check(vector, *driver.together([call]))
    if "expect" in vector and LOSSES[vector["loss"]].traits.compiled:
        assert driver.ran == {("compiled", "cpu")}
