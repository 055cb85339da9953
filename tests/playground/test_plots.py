"""The playground's plots."""

import numpy as np
import pytest
from playwright.sync_api import expect
from scipy.optimize import minimize

from playground.controls import readings

pytestmark = pytest.mark.external


def test_the_curves_come_from_the_service(visit):
    page = visit()
    page.get_by_role("slider", name="residual").fill("2")
    expect(readings(page, "residual")).to_have_text(
        ["4.00", "4.00", "2.00", "1.00", "1.50", "1.00", "1.33", "0.96"]
    )
    with page.expect_request("**/v1/batch"):
        page.get_by_label("Huber's delta").fill("0.5")
    expect(readings(page, "residual").nth(5)).to_have_text("0.50")
    page.get_by_role("slider", name="margin y·p").fill("-1")
    expect(readings(page, "margin")).to_have_text(
        ["2.00", "−1.00", "1.31", "−0.73", "2.72", "−2.72", "1.00", "none"]
    )

    hinge = page.locator("#margin polyline.series-0").first
    expect(hinge).to_be_visible()
    page.get_by_role("checkbox", name="hinge").uncheck()
    expect(hinge).to_be_hidden()


def test_a_slider_stays_where_it_was_put_after_a_tap(visit):
    page = visit("/#compare", width=360, has_touch=True)
    page.locator("#residual .chart").first.tap()
    expect(readings(page, "residual").first).to_have_text("0.00")
    page.get_by_role("slider", name="residual").fill("2")
    page.get_by_label("Huber's delta").fill("0.5")
    expect(readings(page, "residual").nth(5)).to_have_text("0.50")
    expect(page.get_by_role("slider", name="residual")).to_have_value("2")


def best_within(power, free):
    """By SciPy. The weights' signs are those of `free`, which makes the L1 constraint smooth."""
    features, signs = np.array([[1, 0.25], [-0.1, 1.15]]), np.sign(free)
    found = minimize(
        lambda sizes: np.sum((features @ (signs * sizes - free)) ** 2),
        [0.5, 0.5],
        bounds=[(0, 1)] * 2,
        constraints={"type": "ineq", "fun": lambda sizes: 1 - np.sum(sizes**power)},
        tol=1e-13,
    )
    return [f"{w:.3f}".replace("-", "−") if abs(w) > 1e-9 else "exactly 0" for w in signs * found.x]


def test_the_contours_are_a_diamond_and_a_circle_with_the_best_fits(visit):
    page = visit()
    for free in (1.55, 0.4), (1.3, -0.05), (1.1, 1.8):
        for name, weight in zip(("free fit's w₁", "free fit's w₂"), free, strict=True):
            page.get_by_label(name).fill(str(weight))
        expect(readings(page, "penalties")).to_have_text(best_within(1, free) + best_within(2, free))
    for contour, power in zip(page.locator(".contour.bold").all(), (1, 2), strict=True):
        points = [map(float, point.split(",")) for point in contour.get_attribute("points").split()]
        norms = [sum(abs(w / 100) ** power for w in point) for point in points]
        assert norms == pytest.approx([1] * len(norms), abs=0.005)
