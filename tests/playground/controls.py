"""The playground's controls, as its tests work them."""

from playwright.sync_api import expect


def field(page, name):
    return page.get_by_label(name, exact=True).and_(page.locator(".field > *"))


def shows(page, value):
    expect(page.locator("#value")).to_have_text(f"{value:.10g}")


def paste(page, name, text):
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    field(page, name).press("ControlOrMeta+a")
    field(page, name).press("ControlOrMeta+v")


def readings(page, card):
    return page.locator(f"#{card} .legend tbody td")
