"""/docs, in headless Chromium."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.external


def test_it_finds_a_loss_and_shows_its_schema_and_all_of_a_reply(visit):
    page = visit("/docs")
    search = page.locator(".operation-filter-input")
    search.fill("Cross-Entropy")
    expect(page.locator('[data-path="/v1/gradient/cross_entropy"]')).to_be_visible()
    expect(page.locator('[data-path="/v1/gradient/hinge"]')).to_have_count(0)
    search.fill("gradient/hinge")
    page.get_by_text("/v1/gradient/hinge", exact=True).click()
    page.locator("textarea").fill('{"prediction": [-1], "target": [1]}')
    held = []
    page.route("**/hinge", lambda route: held.append(route))
    with page.expect_request("**/hinge"):
        page.get_by_role("button", name="Execute").click()
    expect(page.get_by_role("button", name="Execute")).to_be_disabled()  # so no reply overtakes another
    while not held:
        page.wait_for_timeout(20)
    held[0].continue_()
    expect(page.locator(".live-responses-table")).to_contain_text('"value": 2')
    page.get_by_role("tab", name="Schema").first.click()
    expect(page.locator(".opblock-section-request-body")).to_contain_text("squared")

    search.fill("/v1/losses")
    page.get_by_text("/v1/losses", exact=True).click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"name": "zero_one"')
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
