"""The playground and /docs, in headless Chromium."""

import json
import math
import os
import re
import subprocess
import sys
import urllib.request

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.external


def field(page, name):
    return page.get_by_label(name, exact=True).and_(page.locator(".field > *"))


def shows(page, value):
    expect(page.locator("#value")).to_have_text(f"{value:.10g}")


def snippet_values(page, **variables):
    """Copies the call in each language, and runs it."""
    values = []
    for language, shell in (("curl", "sh"), ("grpcurl", "sh"), ("Python", sys.executable)):
        page.get_by_role("radio", name=language, exact=True).check()
        page.locator("#copy").click()
        page.wait_for_function("() => !getSelection().toString()")
        code = page.evaluate("navigator.clipboard.readText()")
        assert not any(secret in code for secret in variables.values())
        output = subprocess.check_output([shell, "-c", code], text=True, env=os.environ | variables)
        reply = {"value": output.split()[0]} if language == "Python" else json.loads(output)
        values.append(float(reply.get("result", reply)["value"]))
    return values


def test_editing_shows_the_value_and_the_gradient(visit):
    page = visit()
    page.get_by_label("Loss", exact=True).first.select_option("mse")
    field(page, "prediction").fill("1, 2., .3e1")
    field(page, "target").fill("[3, 5, 1]")
    shows(page, 17 / 3)
    expect(page.locator(".tensor tbody td")).to_have_text(["-1.3333", "-2", "1.3333"])
    field(page, "reduction").select_option("none")
    shows(page, 17)
    expect(page.locator(".tensor", has_text="Terms").locator("tbody td")).to_have_text(["4", "9", "4"])
    page.reload()
    expect(page.locator("#name")).to_have_text("mse")


def test_every_loss_starts_with_a_working_example_in_each_form(visit, server):
    losses = json.load(urllib.request.urlopen(f"{server.http}/v1/losses"))["losses"]
    page = visit()
    expect(page.locator("#loss option")).to_have_count(len(losses))
    expect(page.locator("#sums")).to_contain_text("count")
    for loss in losses:
        with page.expect_response(re.compile(f"/{loss['name']}$")) as reply:
            page.locator("#loss").select_option(loss["name"])
        assert reply.value.ok, reply.value.text()
        for form in page.locator("#forms input").all()[1:]:
            with page.expect_response(re.compile(f"/{loss['name']}$")) as reply:
                form.dispatch_event("click")
            assert reply.value.ok, (loss["name"], reply.value.text())


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("target", "[0, 7]", "target[1] is 7"),
        ("logits", "[[1, 2", "check the brackets"),
        ("logits", "<img/src=x/onerror=alert(1)>", "“<img/src=x/onerror=alert(1)>” is not a number"),
        ("label_smoothing", "<b>2</b>", "label_smoothing"),
        ("target", "sha256:<b>x</b>", "sha256:"),
    ],
)
def test_an_error_stands_beside_its_field_as_text(visit, name, text, message):
    page = visit()
    before = field(page, name).input_value()
    field(page, name).fill(text)
    expect(page.locator(f"#error-{name}")).to_contain_text(message)
    expect(field(page, name)).to_have_attribute("aria-invalid", "true")
    expect(page.locator("#value")).to_have_text("No result")
    expect(page.locator("main img, main b")).to_have_count(0)
    field(page, name).fill(before)
    expect(page.locator(f"#error-{name}")).to_be_empty()
    expect(page.locator("#value")).to_have_text(re.compile(r"^\d"))


def test_copied_calls_run(visit):
    page = visit()
    field(page, "logits").fill("[[0.68, -0.8, 0.75], [0, -inf, 0]]")
    field(page, "target").fill("[2, 0]")
    field(page, "reduction").select_option("sum")
    expected = math.log(sum(map(math.exp, (0.68, -0.8, 0.75)))) - 0.75 + math.log(2)
    shows(page, expected)
    assert snippet_values(page) == pytest.approx([expected] * 3)


def readings(page, card):
    return page.locator(f"#{card} .legend tbody td")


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

    def drawing():
        return page.locator("#margin canvas").first.evaluate("canvas => canvas.toDataURL()")

    before = drawing()
    page.get_by_role("checkbox", name="hinge").uncheck()
    assert drawing() != before


def test_the_contours_are_a_diamond_and_a_circle(visit):
    page = visit()
    expect(readings(page, "penalties").nth(1)).to_have_text("0.00")  # the lasso's weight
    expect(readings(page, "penalties").nth(3)).not_to_have_text("0.00")
    for contour, power in zip(page.locator(".contour.bold").all(), (1, 2), strict=True):
        points = [map(float, point.split(",")) for point in contour.get_attribute("points").split()]
        norms = [sum(abs(w / 100) ** power for w in point) for point in points]
        assert norms == pytest.approx([1] * len(norms), abs=0.005)


def test_the_keyboard_reaches_everything(visit):
    page = visit("/?loss=mae")
    expect(readings(page, "penalties").first).not_to_be_empty()
    reached = []
    for _ in range(60):
        page.keyboard.press("Tab")
        reached.append(page.evaluate("document.activeElement.id || document.activeElement.type"))
        if reached[-1] == "loss" and reached.count("loss") == 1:
            page.keyboard.press("ArrowDown")
            expect(page.locator("#name")).not_to_have_text("mae")
    assert {"loss", "radio", "field-prediction", "field-target", "copy", "checkbox", "range"} <= set(reached)


@pytest.mark.parametrize("path", ["/", "/?loss=sigmoid_cross_entropy", "/docs"])
def test_a_narrow_screen_needs_no_sideways_scrolling(visit, path):
    page = visit(path, width=320)
    page.wait_for_load_state("networkidle")
    page.locator("summary").first.click()
    expect(page.locator("details[open] textarea").first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_a_server_with_a_key_and_its_end(visit, start_server):
    guarded = start_server("--api-key", "sesame")
    page = visit("/?loss=mae", base=guarded.http)
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.locator("#key-error")).to_contain_text("refused")
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Enter")
    field(page, "prediction").fill("1")
    field(page, "target").fill("4")
    shows(page, 3)
    assert snippet_values(page, LOSSD_API_KEY="sesame") == [3, 3, 3]

    page.get_by_role("link", name="API").click()
    page.get_by_text("/v1/info", exact=True).click()
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("status")).to_contain_text("200")

    page.get_by_role("link", name="Playground").click()
    expect(page.locator("#sums")).to_contain_text("count")
    page.wait_for_load_state("networkidle")
    guarded.stop()
    field(page, "target").fill("[1, 1]")
    expect(page.locator("#call-error")).to_contain_text("did not answer")


def test_docs_lists_every_route_and_tries_one(visit, server):
    paths = json.load(urllib.request.urlopen(f"{server.http}/openapi.json"))["paths"]
    page = visit("/docs")
    expect(page.locator(".method")).to_have_count(sum(map(len, paths.values())))
    page.get_by_label("Find a route").fill("gradient/hinge")
    page.locator("summary:visible").click()
    expect(page.locator(".row", has_text="squared")).to_contain_text("default false")
    page.get_by_label("body").fill('{"prediction": [-1], "target": [1]}')
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("status")).to_contain_text('"value": 2')

    page.get_by_label("Find a route").fill("")
    page.evaluate("document.querySelectorAll('details').forEach(it => it.open = true)")
    expect(page.locator(".details")).to_have_count(page.locator("details").count())
    assert not re.search(r"undefined|\[object", page.inner_text("main"))
