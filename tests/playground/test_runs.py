"""/runs and the report's file, in headless Chromium."""

from urllib.parse import urlencode

import numpy as np
import pytest
from playwright.sync_api import expect

import lossd

pytestmark = pytest.mark.external

IDS = np.arange(400)
BY = {"region": np.where(IDS < 100, "west", "east"), "sex": np.where(IDS % 2, "f", "m"), "user": IDS // 4}
ERRORS = np.random.default_rng(0).uniform(1, 2, 400)


def add(client, name, errors, rows=slice(None), by=BY):
    by = {column: values[rows] for column, values in by.items()}
    run = client.run(name, losses=["mae"], meta={"note": name})
    run.add(id=IDS[rows], prediction=errors[rows], target=np.zeros(400)[rows], by=by)


@pytest.fixture
def uploader(server):
    with lossd.Client(server.http) as client:
        before = {run["name"] for run in client.runs()}
        yield client
        for name in {run["name"] for run in client.runs()} - before:
            client.run(name).delete()


def headline(page):
    return page.locator("#report h1")


def test_a_report_follows_the_rows_the_choices_and_the_address(visit, uploader, server):
    page = visit("/runs")
    new = ERRORS + np.where(IDS < 100, 0.1, -0.5)
    add(uploader, "page/old", ERRORS)
    uploader.run("page/new", losses=["mae"], meta={"note": "page/new"})
    page.get_by_role("link", name="page/new").click()
    expect(page.locator("#report")).to_contain_text("No rows have arrived")
    expect(page.locator("#caution")).to_contain_text("one look at a finished run")
    add(uploader, "page/new", new, slice(100))
    page.get_by_label("Baseline").select_option("page/old")
    expect(headline(page)).to_have_text("page/new is worse than page/old on the rows that both have.")
    add(uploader, "page/new", new)
    expect(headline(page)).to_have_text("page/new is better than page/old.")

    page.get_by_role("checkbox", name="region").check()
    mixed = "page/new is better than page/old, but it is worse for region = west."
    expect(headline(page)).to_have_text(mixed)
    shared = page.url.removeprefix(server.http)
    page.get_by_role("checkbox", name="sex").check()
    page.get_by_role("button", name="Cross these").click()
    expect(page.get_by_role("row", name="west · f")).to_contain_text("worse")
    page.go_back()
    page.go_back()
    expect(page.get_by_role("checkbox", name="sex")).not_to_be_checked()
    expect(headline(page)).to_have_text(mixed)
    page.get_by_label("Rows that belong together").select_option("user")
    expect(page.get_by_role("row", name="west").first).to_contain_text("unclear")  # of only 25 users

    phone = visit(f"{shared}&utm_source=mail", width=320)
    expect(headline(phone)).to_have_text(mixed)
    assert phone.evaluate("document.documentElement.scrollWidth") <= 320
    uploader.run("page/old").delete()
    expect(phone.locator("#run-error")).to_contain_text("page/old")
    expect(headline(phone)).to_have_count(0)


def test_a_refresh_leaves_open_what_the_reader_opened(visit, uploader):
    add(uploader, "growing", ERRORS, slice(200))
    page = visit("/runs?run=growing&by=user")
    page.get_by_text("25 more slices").click()
    add(uploader, "growing", ERRORS)
    expect(page.locator("#report details[open]")).to_contain_text("75 more slices")


def test_callers_text_stays_text_on_the_page_and_in_its_file(visit, uploader, tmp_path):
    text = "\"'><img src=x onerror=alert(1)></style>?a=1&b#%2F" + "w" * 60
    add(uploader, text, ERRORS, by={text: np.full(400, text)})
    page = visit("/runs", width=320)
    expect(page.locator("#runs")).to_contain_text(f"note: {text}")
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    page.get_by_role("link", name=text).click()
    page.get_by_role("checkbox", name=text).check()
    expect(page.get_by_role("rowheader", name=text)).to_be_visible()
    assert page.url.endswith(urlencode({"by": text}))
    expect(page.locator("main img")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") <= 320

    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    download.value.save_as(tmp_path / "report.html")
    saved = visit("/report.html", base=tmp_path.as_uri(), width=320)
    expect(saved.locator("h1")).to_contain_text(f"{text} scores")
    expect(saved.locator("img")).to_have_count(0)
    for shown in page, saved:
        expect(shown.locator(".report")).to_have_css("display", "grid")  # its policy lets its style apply
    assert saved.evaluate("document.documentElement.scrollWidth") <= 320


def test_a_shared_address_asks_for_the_key_and_outlasts_a_restart(visit, start_server):
    guarded = start_server("--api-key", "sesame")
    with lossd.Client(guarded.http, api_key="sesame") as client:
        add(client, "kept", np.full(400, 2.0), slice(100))
    page = visit("/runs?run=kept&by=region", base=guarded.http)
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Enter")
    expect(headline(page)).to_have_text("kept scores 2.000 on mae.")
    assert "sesame" not in page.url

    guarded.stop()
    expect(page.locator("#outage")).to_be_visible()
    expect(headline(page)).to_be_visible()
    start_server("--api-key", "sesame", "--http-port", guarded.http_port, "--data-dir", guarded.data_dir)
    with lossd.Client(guarded.http, api_key="sesame") as client:
        add(client, "kept", np.full(400, 3.0))
    expect(headline(page)).to_have_text("kept scores 3.000 on mae.")
    expect(page.locator("#outage")).to_be_hidden()
