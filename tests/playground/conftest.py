import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def browser():
    """For this folder only, since Playwright keeps an event loop running in this thread."""
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "these tests need Chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture
def visit(browser, server):
    """Opens a page. A script error, a breach of its policy or a request elsewhere fails the test."""
    contexts, faults = [], []

    def open_page(path="/", base=server.http, width=1280, **options):
        permissions = ["clipboard-read", "clipboard-write"]
        viewport = {"width": width, "height": 900 if width > 600 else 640}
        contexts.append(browser.new_context(viewport=viewport, permissions=permissions, **options))
        page = contexts[-1].new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("request", lambda sent: sent.url.startswith(base) or faults.append(sent.url))
        page.on("console", lambda said: "Content Security" in said.text and faults.append(said.text))
        page.goto(base + path)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults
