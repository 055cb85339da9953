"""The playground, in headless Chromium."""

import json
import math
import os
import re
import signal
import subprocess
import sys
import urllib.request
from urllib.parse import urlencode

import numpy as np
import pytest
from playwright.sync_api import expect
from scipy.optimize import minimize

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
    expect(page.locator(".cells span")).to_have_text(["-1.3333", "-2", "1.3333"])
    field(page, "reduction").select_option("none")
    shows(page, 17)
    expect(page.locator(".tensor", has_text="Terms").locator(".cells span")).to_have_text(["4", "9", "4"])


PASTED = {
    "1\n2.5\n-3\n": [1, 2.5, -3],
    "1\t2.5\t−3\n": [1, 2.5, -3],
    "1\t2\n3\t4\n": [[1, 2], [3, 4]],
    "1,2,3\n4,5,6": [[1, 2, 3], [4, 5, 6]],
    "1, 2,\n3, 4,": [1, 2, 3, 4],
    "price\n$1,250.50\n$980.00\n": [1250.5, 980],
    "1,250.50\t1,300.00": [1250.5, 1300],
    "1.250,5\t0,25": [1250.5, 0.25],
    "1\u202f250,5;2 000": [1250.5, 2000],
    "0,5\n1\n": [0.5, 1],
    "12%\n7.5%": [0.12, 0.075],
    "TRUE\nFALSE": [True, False],
    "7": 7,
    "[1,2,3]": [1, 2, 3],
    "(1, 2)": [1, 2],
    "[1. 2. 3.]": [1, 2, 3],
    "[[ 1.e-03 -inf]\n [ nan  4.]]": [[0.001, "-Infinity"], [None, 4]],
    "array([[1., 2.],\n       [3., 4.]], dtype=float32)": [[1, 2], [3, 4]],
    "x = np.array([1, np.inf, float('-inf')])": [1, "Infinity", "-Infinity"],
    "[np.float64(1.5), np.float64(2.0)]": [1.5, 2],
    "tensor([0.5000, 2.0000], device='cuda:0', grad_fn=<MulBackward0>)": [0.5, 2],
    "Parameter containing:\ntensor([[1.]], requires_grad=True)": [[1]],
    "tensor(3.)": 3,
    "<tf.Tensor: shape=(2,), dtype=float32, numpy=array([1., 2.], dtype=float32)>": [1, 2],
}
REFUSED = {
    "1,250.50": "several ways",
    "0,5\n1,5": "several ways",
    "1,2, 3": "several ways",
    "[1,250.50, 1,300.00]": "every comma",
    "[1,5 2,5]": "every comma",
    "1,5\t2.5": "commas and points",
    "1\t\t3": "row 1, column 2 is empty",
    "\t2\n3\t4": "row 1, column 1 is empty",
    "1\n\n3": "row 2, column 1 is empty",
    "[1, , 3]": "missing",
    "1\t2\n3": "row 1 has 2 and row 2 has 1",
    "1,2,3\n4,5": "row 1 has 3 and row 2 has 2",
    "(5.00)": "not a number",
    "1\n#DIV/0!": "not a number",
    "array([0, 1, ..., 998, 999])": "left out",
    "[1, 2)": "brackets",
    "[1]]": "brackets",
}


def test_text_is_read_as_it_was_meant_or_refused(visit):
    read = visit().evaluate(
        """async (texts) => {
          const { readTensor, Unreadable } = await import("./static/pasted.js");
          return texts.map((text) => {
            try { return readTensor(text).value; }
            catch (error) { return error instanceof Unreadable && error.message; }
          });
        }""",
        [*PASTED, *REFUSED],
    )
    read = dict(zip([*PASTED, *REFUSED], read, strict=True))
    assert {text: read[text] for text in PASTED} == PASTED
    assert {text: read[text] for text, why in REFUSED.items() if why not in str(read[text])} == {}


def paste(page, name, text):
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    field(page, name).press("ControlOrMeta+a")
    field(page, name).press("ControlOrMeta+v")


def test_a_paste_shows_its_shape_and_a_doubt_is_a_question(visit):
    page = visit("/?loss=mae")
    paste(page, "prediction", "1\t2\r\n3\t4\r\n")
    paste(page, "target", "tensor([[0., 0.],\n        [0., 0.]])")
    shows(page, 2.5)
    expect(page.locator("#shape-prediction")).to_have_text("shape (2, 2)")
    paste(page, "prediction", "1,250.50")
    paste(page, "target", "1,300.00")
    expect(page.locator("#value")).to_have_text("No result")
    assert page.locator("#copy").is_disabled()
    assert "curl" not in page.inner_text("#code")
    page.get_by_role("button", name="1250.5", exact=True).click()
    page.get_by_role("button", name="1300", exact=True).click()
    shows(page, 49.5)


def test_the_page_follows_its_address_and_keeps_what_was_typed(visit):
    page = visit()
    page.locator("#loss").select_option("huber")
    field(page, "prediction").fill("5")
    field(page, "target").fill("1")
    field(page, "delta").fill("2")
    page.get_by_role("link", name="Plots").click()
    page.locator("#loss").select_option("mae")
    expect(field(page, "target")).not_to_have_value("1")
    page.go_back()
    shows(page, 6)
    assert "loss=huber" in page.url
    page.go_forward()
    expect(page.locator("#name")).to_have_text("mae")
    page.locator("#loss").select_option("huber")
    shows(page, 6)
    page.reload()
    shows(page, 6)
    shows(visit(base=page.url[: page.url.index("/?")], path=page.url[page.url.index("/?") :]), 6)
    page.get_by_role("button", name="Back to the example").click()
    expect(field(page, "delta")).to_have_value("")


def test_numbers_too_long_for_an_address_survive_a_reload(visit):
    page = visit("/?loss=l1_penalty")
    paste(page, "coefficients", "1.000000000000000000000000000000000000000000000000\n" * 2500)
    expect(page.locator("#sums")).to_contain_text("2500")
    assert len(page.url) < 100
    page.reload()
    expect(page.locator("#sums")).to_contain_text("2500")


def test_an_address_may_name_no_loss_or_the_plots(visit):
    page = visit("/?loss=hubr")
    expect(page.locator("#summary")).to_contain_text("did you mean huber")
    expect(page.locator("#value")).to_be_hidden()
    expect(visit("/#compare", width=360).locator("#compare-title")).to_be_in_viewport()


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
        ("logits", "<img/src=x/onerror=alert(1)>", "“<img/src=x/onerror=” is not a number"),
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
    page.locator("#more summary").click()
    field(page, "keep_axes").fill("0")
    expect(page.locator(".tensor", has_text="kept axes").locator(".cells span").last).to_have_text("0.69315")
    expected = math.log(sum(map(math.exp, (0.68, -0.8, 0.75)))) - 0.75 + math.log(2)
    shows(page, expected)
    assert snippet_values(page) == pytest.approx([expected] * 3)


def test_copied_calls_with_sparse_features_run(visit):
    fields = {"(form)": "linear model", "features": "", "coefficients": "2 5", "target": "1 1"}
    sparse = {"features.indptr": "0 1 2", "features.indices": "1 0", "features.values": "1 2"}
    page = visit(f"/?loss=mae#{urlencode(fields | sparse)}")
    shows(page, 3.5)
    assert snippet_values(page) == [3.5] * 3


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


def test_a_phone_shows_the_value_first_and_all_of_the_gradient(visit):
    page = visit(width=320)
    expect(page.locator("#sums")).to_contain_text("count")
    expect(page.locator("#value")).to_be_in_viewport(ratio=1)
    expect(page.locator("#symbols var")).to_have_text(["q", "t"])
    page.locator("#loss").select_option("sigmoid_cross_entropy")
    page.locator("#more summary").click()
    for size in 30, 1000:
        field(page, "logits").fill("0 " * size)
        field(page, "target").fill("1 " * size)
        if size > 30:
            page.get_by_role("button", name="Show all 1000").click()
        expect(page.locator(".cells span")).to_have_count(size)
        assert page.locator(".cells span").last.bounding_box()["x"] < 320
        assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_a_server_with_a_key_that_hangs_stops_and_returns(visit, start_server):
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

    (worker,) = guarded.workers()
    worker.send_signal(signal.SIGSTOP)
    try:
        page.locator("#loss").select_option("mse")
        page.get_by_label("Huber's delta").fill("0.5")
        expect(page.locator("#value")).to_have_text("Computing…")
        expect(page.locator("#code")).to_contain_text('"mse"')
        expect(page.locator("#residual")).to_have_attribute("aria-busy", "true")
        expect(page.locator("#outage")).to_be_visible()
        page.locator("#loss").select_option("mae")
    finally:
        worker.send_signal(signal.SIGCONT)
    shows(page, 3)
    expect(page.locator("#outage")).to_be_hidden()

    guarded.stop()
    field(page, "target").fill("8")
    page.get_by_label("Huber's delta").fill("0.25")
    expect(page.locator("#call-error")).to_contain_text("did not answer")
    expect(page.locator("#server")).to_contain_class("down")
    expect(readings(page, "residual").nth(5)).to_be_empty()
    start_server("--api-key", "sesame", "--http-port", guarded.http_port)
    shows(page, 7)
    expect(readings(page, "residual").nth(5)).to_have_text("0.25")
    expect(page.locator("#server")).not_to_contain_class("down")

    page.get_by_role("link", name="API").click()
    page.get_by_text("/v1/info", exact=True).click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table .response .response-col_status")).to_have_text("200")
