"""The console, in a browser."""

import pytest

from tests.browsing import PHONE, press
from tests.explorer import models

expect = pytest.importorskip("playwright.sync_api").expect


def run(page, text):
    page.get_by_label("Query").fill(text)
    page.keyboard.press("Control+Enter")


def test_the_console(page, address):
    page.goto(f"{address}#/console")
    run(page, "SELECT flopz FROM nodes")
    expect(page.get_by_role("alert")).to_contain_text('"flops"')
    run(page, "SELECT sum(hash(i)) FROM range(10e13::BIGINT) r(i)")
    page.get_by_role("heading", name="Examples").click()
    page.keyboard.press("Escape")
    expect(page.get_by_text("Cancelled.")).to_be_visible()
    run(page, "SELECT model, macs FROM model_summary WHERE model = 'huge'")
    expect(page.locator(".rows td")).to_have_text(["huge", str(models.HUGE**3)])
    page.get_by_label("Chart").select_option("bar")
    expect(page.locator(".barlayer .point")).to_have_count(1)
    with page.expect_download() as download:
        press(page, "Download CSV")
    assert download.value.path().read_text() == f"model,macs\nhuge,{models.HUGE**3}\n"

    page.get_by_label("Language").select_option("pattern")
    page.get_by_placeholder("every model").fill("stack")
    run(page, "(m:MatMul)->(r:Relu)")
    expect(page.locator(".legend")).to_contain_text("12 nodes highlighted")
    press(page, "Show row 3")
    expect(page.locator(".frame.repeat")).to_contain_text("3 of 6")
    expect(page.locator(".box.marked .title")).to_have_text(["MatMul", "Relu"])
    page.locator(".history").get_by_role("button", name="SELECT flopz").click()
    expect(page.get_by_role("alert")).to_contain_text("flopz")
    page.get_by_label("Find in the schema").fill("max_fan_in")
    expect(page.locator(".entry dt:visible").first).to_contain_text("max_fan_in")
    page.get_by_label("Find in the schema").fill("hotspots")
    page.locator(".entry:visible summary").click()
    press(page, "Run an example")
    expect(page.locator(".rows th").nth(1)).to_have_text("node_id")


def test_a_chart_says_what_it_lacks_and_keeps_its_axes(page, address):
    page.set_viewport_size({"width": PHONE, "height": 800})
    page.goto(f"{address}#/console?chart=bar")
    run(page, "SELECT model, node_count, flops FROM model_summary")
    page.get_by_label("y", exact=True).select_option("flops")
    expect(page.locator(".chart .textpoint")).to_have_text(["NULL"])
    page.get_by_label("Chart").select_option("line")
    run(
        page,
        "SELECT node_id, depth, flops, model FROM range(100), nodes WHERE model IN ('stack', 'deeper') ORDER BY range",
    )
    expect(page.get_by_text("This draws only the first 1,000 rows")).to_be_visible()
    expect(page.locator(".chart .ytitle")).to_have_text("flops")
    expect(page.locator(".chart .scatterlayer .trace")).to_have_count(2)
    page.get_by_label("Model", exact=True).select_option("deeper")
    expect(page.locator(".graph .legend")).to_contain_text("33 nodes highlighted, from the first rows only")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE


def test_a_draft_outlasts_a_reload_and_old_rows_are_marked(changing, page):
    store, address = changing
    page.goto(f"{address}#/console")
    run(page, "SELECT count(*) FROM models")
    page.get_by_label("Query").fill("SELECT half a thou")
    page.reload()
    expect(page.get_by_label("Query")).to_have_value("SELECT half a thou")
    expect(page.locator(".rows td")).to_have_text(["6"])
    store.remove(["huge"])
    expect(page.get_by_role("button", name="Download CSV")).to_be_disabled()
    press(page, "Run it again")
    expect(page.locator(".rows td")).to_have_text(["5"])
    expect(page.get_by_role("button", name="Download CSV")).to_be_enabled()
