"""Reading one model, in a browser."""

import pytest

from graphstore import GraphBuilder
from tests.browsing import PHONE, WIDE, press
from tests.explorer import models

expect = pytest.importorskip("playwright.sync_api").expect
LAYER_FLOPS = 2 * 2 * models.WIDTH**2 + 2 * models.WIDTH


def fact(page, label):
    return page.locator(f"dt:text-is('{label}') + dd")


def type_size(page, name, size):
    """Key by key, since Firefox sees no change in a field that is filled at once."""
    field = page.get_by_label(name, exact=True)
    field.select_text()
    field.press_sequentially(size)


def test_reading_a_model(page, address, explored):
    page.goto(f"{address}#/model?model=stack")
    expect(page.locator(".frame.repeat")).to_contain_text("1 of 6")
    expect(page.locator(".arrow text").first).to_have_text("1×16")
    press(page, "Fold layers.0")
    expect(page.locator(".box .title")).to_have_text(["layers.0–5 ×6", "MatMul"])
    page.get_by_role("button", name="Unfold layers.0").press("Enter")
    expect(page.locator(".frame.repeat")).to_be_visible()

    page.get_by_label("Find", exact=True).fill("layers.3.mlp.down")
    expect(page.locator(".frame.repeat")).to_contain_text("4 of 6")
    press(page, "Next copy")
    expect(page.locator(".legend")).to_contain_text("1 of them in copies not shown")
    expect(page.locator(".box.marked")).to_have_count(0)
    page.get_by_label("Found").locator("td button").click()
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
    expect(page.locator("aside canvas")).to_have_count(2)

    layer = page.locator(".graph > svg > g")
    before = layer.get_attribute("transform")
    page.locator(".graph > svg").press("+")
    expect(layer).not_to_have_attribute("transform", before)

    flops = 6 * LAYER_FLOPS + 2 * models.WIDTH * 4
    type_size(page, "batch", "1000")
    page.keyboard.press("Enter")
    expect(fact(page, "FLOPs")).to_have_attribute("title", f"{1000 * flops:,}")
    page.reload()
    expect(page.locator(".box.selected .detail")).to_contain_text("down")
    page.locator(".panel.chosen").get_by_role("link", name="SQL").first.click()
    expect(page.locator(".rows")).to_contain_text(str(1000 * 2 * models.WIDTH**2))
    assert explored.sql("SELECT flops FROM model_summary WHERE model = 'stack'").scalar() == flops


def test_kernels_unknowns_and_odd_names_on_a_phone(page, address):
    page.set_viewport_size({"width": PHONE, "height": 800})
    page.goto(f"{address}#/model?model=stack@fused")
    expect(page.locator(".box.kernel .title").first).to_have_text("MatMul + Relu")
    press(page, "Unfold MatMul + Relu")
    panel = page.locator(".panel.chosen")
    expect(panel.locator("tbody tr").first).to_contain_text(str(2 * models.WIDTH**2 + models.WIDTH))
    expect(panel.get_by_label("Time")).to_contain_text("predicted, on")
    expect(panel.locator("h3").first).to_be_in_viewport()
    panel.get_by_label("Its nodes").locator("td button").first.click()
    expect(page.locator(".box.selected")).to_be_in_viewport()
    expect(panel.get_by_label("Tensors")).to_be_visible()
    assert (
        page.locator("aside td.n").evaluate_all("all => Math.max(...all.map(e => e.getBoundingClientRect().right))")
        <= PHONE
    )
    page.goto(f"{address}#/model?model=open")
    press(page, "Relu, ")
    expect(page.locator(".panel.chosen")).to_contain_text("--dim frames=SIZE")
    type_size(page, "frames", "5")
    page.keyboard.press("Enter")
    expect(fact(page, "FLOPs")).to_have_text("15")
    page.goto(address)
    page.get_by_role("link", name=models.HOSTILE).click()
    expect(page.locator("h1")).to_have_text(models.HOSTILE)
    expect(page.locator("aside canvas")).to_have_count(2)
    assert page.locator("main img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE
    page.goto(f"{address}#/model?model=stak")
    expect(page.get_by_role("alert").first).to_contain_text("Did you mean 'stack'")


@pytest.mark.parametrize("width", [WIDE, PHONE])
def test_the_first_picture_can_be_read_and_dragged(page, address, width):
    page.set_viewport_size({"width": width, "height": 640})
    page.goto(f"{address}#/model?model=stack")
    expect(page.locator("aside canvas")).to_have_count(2)
    pixels = "all => all.map(text => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a)"
    assert min(page.locator(".graph text").evaluate_all(pixels)) >= 10
    assert page.evaluate("typeof Plotly") == "undefined"
    box = page.locator(".box").first
    box.hover()
    before = box.bounding_box()
    page.mouse.down()
    page.mouse.move(before["x"] + before["width"] / 2 + 40, before["y"] + before["height"] / 2, steps=2)
    page.mouse.up()
    page.wait_for_function(
        "x => Math.abs(document.querySelector('.box').getBoundingClientRect().x - x) < 3", arg=before["x"] + 40
    )
    assert "node=" not in page.url and "open=" not in page.url


def test_sizes_are_typed_in_turn_and_the_peak_is_clicked(changing, page):
    store, address = changing
    builder = GraphBuilder("image")
    x = builder.input("x", ["height", "width"])
    for step in range(600):
        x = builder.op("Relu", x)
        if step == 301:
            x = builder.op("ReduceSum", builder.op("Concat", x, x, x, axis=0, name="widest"), name="after")
    store.add(builder.build(), dims={"height": 224, "width": 224})
    page.goto(f"{address}#/model?model=image")
    type_size(page, "height", "300")
    page.keyboard.press("Tab")
    expect(page.get_by_text("Not stored")).to_be_visible()
    page.keyboard.type("300")
    expect(page.get_by_label("width", exact=True)).to_have_value("300")

    canvas = page.get_by_label("Live memory").locator("canvas")
    expect(page.locator("[aria-busy]")).to_have_count(0)
    dot = canvas.evaluate("canvas => Chart.getChart(canvas).getDatasetMeta(1).data[0].getCenterPoint()")
    canvas.click(position={"x": dot["x"] + 3, "y": dot["y"]})
    expect(page.locator(".panel.chosen h3").first).to_have_text("widest")


def test_predicted_time_and_its_calibration(page, measured):
    page.goto(f"{measured}#/model?model=p192")
    page.get_by_label("Colour by").select_option("predicted")
    expect(page.get_by_label("Time on")).to_have_value("board litert")
    expect(page.locator(".box .detail")).to_contain_text("~")
    card = page.get_by_label("Predicted against measured")
    expect(card).to_contain_text("learnt from 5 times")
    times = card.locator("canvas").evaluate("canvas => Chart.getChart(canvas).data.datasets[1].data.map(({x}) => x)")
    assert sorted(times) == [latency for latency, _ in models.RESULTS.values()]
