"""Headless browsers, for the report and the explorer."""

import shutil
from contextlib import contextmanager

import pytest

ENGINES = ("chromium", "firefox")
WIDE, PHONE = 1280, 390
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


@contextmanager
def launched(engine):
    playwright = pytest.importorskip("playwright.sync_api")
    playwright.expect.set_options(timeout=30_000)
    if not (program := shutil.which(engine)):
        pytest.skip(f"needs {engine}")
    with playwright.sync_playwright() as driver:
        if engine == "chromium":
            yield driver.chromium.launch(executable_path=program, args=[*QUIET.split(), "--no-first-run"])
            return
        # This channel drives an ordinary Firefox, not Playwright's own build.
        browser = driver.firefox.launch(executable_path=program, channel="moz-firefox")
        try:
            browser.new_page().close()
        except playwright.Error as error:
            pytest.skip(f"this Playwright cannot drive this Firefox, as 1.62 can: {error.message}")
        yield browser


def printed_text(page):
    """What lies within the edges of the A4 sheets, with no white space, since a cell may wrap anywhere."""
    pdfium = pytest.importorskip("pypdfium2")
    if page.context.browser.browser_type.name != "chromium":
        pytest.skip("Playwright prints only with Chromium")
    sheets = pdfium.PdfDocument(page.pdf(format="A4"))
    return "".join("".join(sheet.get_textpage().get_text_bounded() for sheet in sheets).split())


def press(page, name):
    page.get_by_role("button", name=name).first.click()


@contextmanager
def watched_page(browser, home, width=WIDE):
    """Fails on any console error or dialog, and on any request for something outside `home`."""
    page, problems = browser.new_page(viewport={"width": width, "height": 900}), []
    page.set_default_navigation_timeout(120_000)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda sent: sent.url.removeprefix("blob:").startswith(home) or problems.append(sent.url))
    yield page
    page.close()
    assert not problems, problems
