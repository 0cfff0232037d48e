"""What a person does in each view, in headless Chromium."""

import pytest

from graphstore import Store
from graphstore.explorer.server import launcher
from tests.browsing import chromium, watched_page
from tests.explorer import models

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)
LAYER_FLOPS = 2 * 2 * models.WIDTH**2 + 2 * models.WIDTH


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser, address):
    with watched_page(browser, (address.partition("?")[0], "file:")) as opened:
        yield opened


def press(page, name):
    page.get_by_role("button", name=name).first.click()


def fact(page, label):
    return page.locator(f"dt:text-is('{label}') + dd")


def test_finding_and_comparing_models(page, address, tmp_path):
    page.goto(launcher(address, tmp_path))
    names = page.locator("#totals tbody a")
    expect(names).to_have_text([models.HOSTILE, "deeper", "huge", "open", "stack", "stack@fused"])
    expect(page.locator("tr:has(abbr:text('partial')) a")).to_have_text(["open"])
    expect(page.get_by_title(f"{2 * models.HUGE**3:,}")).to_be_visible()
    press(page, "FLOPs")
    expect(names).to_have_text(["huge", "deeper", "stack", "stack@fused", models.HOSTILE, "open"])
    page.keyboard.press("/")
    page.keyboard.type("batch=16")
    expect(names).to_have_text(["deeper"])
    page.go_back()
    press(page, "stacks")
    expect(page.locator("#totals tbody tr")).not_to_have_count(6)
    page.get_by_label("y axis").select_option("depth")
    page.get_by_label("Compare stack", exact=True).check()
    page.get_by_label("Compare deeper").check()
    page.reload()
    expect(page.locator(".plot .ytitle")).to_have_text("depth")
    page.get_by_role("link", name="Diff 2 models").click()
    expect(page.get_by_text("8 added, 0 removed")).to_be_visible()
    page.get_by_label("Changes by op").get_by_role("link", name="SQL").click()
    expect(page.locator(".rows tbody tr").first.locator("td")).to_contain_text(["MatMul", "13", "17"])


def test_reading_a_model(page, address, explored):
    page.goto(f"{address}#/model?model=stack")
    expect(page.locator(".frame.repeat")).to_contain_text("1 of 6")
    expect(page.locator(".arrow text").first).to_have_text("1×16")
    press(page, "Fold layers.0")
    expect(page.locator(".box .title")).to_have_text(["layers.0–5 ×6", "MatMul"])
    page.get_by_role("button", name="Unfold layers.0").press("Enter")
    expect(page.locator(".frame.repeat")).to_be_visible()

    page.get_by_label("Find", exact=True).fill("layers.3.mlp.down")
    page.get_by_label("Found").get_by_role("button").click()
    expect(page.locator(".frame.repeat")).to_contain_text("4 of 6")
    expect(page.locator(".box.selected .detail")).to_contain_text("down")
    expect(page.get_by_label("Tensors")).to_contain_text("down3")
    # Three layers and two nodes lie before it; the Add, two layers and the head after it.
    for mark, count in (("Ancestors", 3 * 4 + 2), ("Descendants", 1 + 2 * 4 + 1), ("Critical path", 25)):
        press(page, mark)
        expect(page.locator(".legend")).to_contain_text(f"{count} nodes highlighted")
    page.get_by_label("Colour by").select_option("params")
    expect(page.locator(".box.selected")).to_contain_text("256 params")
    page.get_by_label("Device").select_option("h100-sxm")
    page.get_by_label("Colour by").select_option("roofline")
    expect(page.locator(".legend")).to_contain_text("roofline time")
    expect(page.locator("aside .main-svg .scatterlayer")).to_have_count(2)

    layer = page.locator(".graph > svg > g")
    before = layer.get_attribute("transform")
    page.locator(".graph > svg").press("+")
    expect(layer).not_to_have_attribute("transform", before)

    flops = 6 * LAYER_FLOPS + 2 * models.WIDTH * 4
    page.get_by_label("batch", exact=True).fill("1000")
    page.keyboard.press("Enter")
    expect(fact(page, "FLOPs")).to_have_attribute("title", f"{1000 * flops:,}")
    page.reload()
    expect(page.locator(".box.selected .detail")).to_contain_text("down")
    page.locator(".panel.node").get_by_role("link", name="SQL").first.click()
    expect(page.locator(".rows")).to_contain_text(str(1000 * 2 * models.WIDTH**2))
    assert explored.sql("SELECT flops FROM model_summary WHERE model = 'stack'").scalar() == flops


def test_kernels_unknowns_and_odd_names_on_a_phone(page, address):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{address}#/model?model=stack@fused")
    expect(page.locator(".box.kernel .title").first).to_have_text("MatMul + Relu")
    page.goto(f"{address}#/model?model=open")
    press(page, "Relu, ")
    expect(page.locator(".panel.node")).to_contain_text("--dim frames=SIZE")
    page.get_by_label("frames").fill("5")
    page.keyboard.press("Enter")
    expect(fact(page, "FLOPs")).to_have_text("15")
    page.goto(address)
    page.get_by_role("link", name=models.HOSTILE).click()
    expect(page.locator("h1")).to_have_text(models.HOSTILE)
    expect(page.locator("aside .main-svg .scatterlayer")).to_have_count(2)
    assert page.locator("main img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.goto(f"{address}#/model?model=stak")
    expect(page.get_by_role("alert").first).to_contain_text("Did you mean 'stack'")


def test_the_console(page, address):
    def run(text):
        page.get_by_label("Query").fill(text)
        page.keyboard.press("Control+Enter")

    page.goto(f"{address}#/console")
    run("SELECT flopz FROM nodes")
    expect(page.get_by_role("alert")).to_contain_text('"flops"')
    run("SELECT sum(hash(i)) FROM range(10e13::BIGINT) r(i)")
    press(page, "Cancel")
    expect(page.get_by_text("Cancelled.")).to_be_visible()
    run("SELECT model, macs FROM model_summary WHERE model = 'huge'")
    expect(page.locator(".rows td")).to_have_text(["huge", str(models.HUGE**3)])
    page.get_by_label("Chart").select_option("bar")
    expect(page.locator(".barlayer .point")).to_have_count(1)
    with page.expect_download() as download:
        press(page, "Download CSV")
    assert download.value.path().read_text() == f"model,macs\nhuge,{models.HUGE**3}\n"

    page.get_by_label("Language").select_option("pattern")
    page.get_by_placeholder("every model").fill("stack")
    run("(m:MatMul)->(r:Relu)")
    expect(page.locator(".legend")).to_contain_text("12 nodes highlighted")
    press(page, "Show row 3")
    expect(page.locator(".frame.repeat")).to_contain_text("3 of 6")
    expect(page.locator(".box.marked .title")).to_have_text(["MatMul", "Relu"])
    page.locator(".history").get_by_role("button", name="SELECT flopz").click()
    expect(page.get_by_role("alert")).to_contain_text("flopz")
    page.get_by_label("Find in the schema").fill("hotspots")
    page.locator(".entry:visible summary").click()
    press(page, "Run an example")
    expect(page.locator(".rows th").nth(1)).to_have_text("node_id")


def test_new_models_appear(browser, serving, tmp_path):
    store = Store(tmp_path / "new.duckdb")
    with serving(store.path) as address, watched_page(browser, address) as page:
        page.goto(address)
        expect(page.get_by_text("No models yet")).to_be_visible()
        store.add(models.product("fresh", 2))
        expect(page.locator("#totals tbody a")).to_have_text(["fresh"])
