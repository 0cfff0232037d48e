"""Finding and comparing models, in a browser."""

import pytest

from graphstore import Store, write_report
from graphstore.explorer.server import launcher
from tests.browsing import PHONE, press, printed_text
from tests.explorer import models

expect = pytest.importorskip("playwright.sync_api").expect
ALL = [models.HOSTILE, "deeper", "huge", "open", "stack", "stack@fused"]
# The weights of a stack are 2 KiB for each layer, and 256 bytes more.
FILTERS = {
    "weights>12KiB": (["deeper", "huge", "stack", "stack@fused"], ""),
    "weights < 12.25 KiB": ([models.HOSTILE, "open"], ""),
    "weight_bytes=12544 is:variant": (["stack@fused"], ""),
    f"macs>={models.HUGE**3}": (["huge"], ""),
    "flops>1G": (["huge"], "unknown: 1 model"),
    f"macs>{models.HUGE**3} huge": ([], ""),
    "params>1B": (["huge"], ""),
    "batch>1 tag:STACKS": (["deeper"], ""),
    "is:foo": (ALL, "is: takes partial"),
    "flops<lots": (ALL, "takes an amount"),
    "wieghts<1M": ([], "no total, metric or size"),
    "tag:gone": ([], "No model has the tag"),
}


def names(page):
    return page.locator("#totals tbody tr:visible a")


def test_finding_and_comparing_models(page, address, tmp_path):
    page.goto(launcher(address, tmp_path))
    expect(names(page)).to_have_text(ALL)
    expect(page.locator("tr:has(abbr:text('partial')) a")).to_have_text(["open"])
    expect(page.get_by_title(f"{2 * models.HUGE**3:,}")).to_be_visible()
    press(page, "FLOPs")
    expect(names(page)).to_have_text(["huge", "deeper", "stack", "stack@fused", models.HOSTILE, "open"])
    page.keyboard.press("/")
    page.keyboard.type("batch=16")
    expect(names(page)).to_have_text(["deeper"])
    press(page, "stacks")
    page.get_by_label("Search models").fill("huge")
    expect(page.get_by_text("No model matches")).to_be_visible()
    page.evaluate("history.back()")
    expect(names(page)).to_have_text(["deeper"])
    expect(page.get_by_label("Search models")).to_have_value("batch=16")

    page.get_by_label("Search models").fill("")
    expect(names(page)).to_have_count(6)
    page.get_by_label("y axis").select_option("depth")
    page.get_by_label("Compare stack", exact=True).check()
    page.get_by_label("Compare deeper").check()
    page.reload()
    expect(page.locator(".plot .ytitle")).to_have_text("depth")
    page.get_by_role("link", name="Diff 2 models").click()
    expect(page.get_by_text("8 added, 0 removed")).to_be_visible()
    page.get_by_label("Changes by op").get_by_role("link", name="SQL").click()
    expect(page.locator(".rows tbody tr").first.locator("td")).to_contain_text(["MatMul", "13", "17"])


@pytest.mark.parametrize("where", ["explorer", "report"])
def test_one_filter_language(page, address, explored, tmp_path, where):
    page.goto(address if where == "explorer" else write_report(explored, tmp_path / "r.html").as_uri())
    for text, (found, said) in FILTERS.items():
        page.locator("input[type=search]").fill(text)
        expect(names(page)).to_have_text(found)
        expect(page.locator("main")).to_contain_text(said or ("" if found else "No model matches"))
    if where == "report":
        page.wait_for_selector("body[data-drawn]")


def test_a_variants_diff_shows_its_recipe_and_sorts(page, address):
    page.goto(f"{address}#/compare?model=stack&model=stack@fused")
    totals = page.get_by_label("Totals")
    expect(totals).to_contain_text("stack@fused is stack with --fuse")
    expect(page.get_by_label("Changes by op")).to_contain_text("Relu")
    for _ in ("descending", "ascending"):
        totals.locator("th button").nth(1).click()
    # Twelve products and the head.
    expect(totals.locator("tbody tr").first.locator("td")).to_contain_text(["layer depth", "13"])


def test_what_is_removed_lets_go_and_the_scroll_stays(changing, page):
    store, address = changing
    page.set_viewport_size({"width": PHONE, "height": 800})
    page.goto(f"{address}#/models?pick=stack&pick=huge&pick=deeper")
    table = page.locator(".list .scroll")
    table.evaluate("table => table.scrollTo(120, 0)")
    store.remove(["deeper", models.HOSTILE])
    expect(page.get_by_role("link", name="Diff 2 models")).to_be_visible()
    expect(names(page)).to_have_count(4)
    assert table.evaluate("table => table.scrollLeft") == 120
    page.goto(f"{address}#/models?tag=<b>")
    expect(page.get_by_role("status").filter(has_text="No model has the tag")).to_be_visible()
    press(page, "<b>")
    expect(names(page)).to_have_count(4)
    page.goto(f"{address}#/compare?model=deeper&model=stack&model=huge")
    expect(page.locator("h1")).to_have_text("stack → huge")
    expect(page.get_by_text("Not in the database: deeper")).to_be_visible()


def test_measurements_predictions_and_the_front(page, measured):
    page.goto(measured)
    expect(page.locator("#totals th")).to_contain_text(["latency_ms", "top1", "predicted_ms"])
    expect(page.locator("tr:has-text('p128') td")).to_contain_text(["4", "60", "~"])
    press(page, "predicted_ms")
    expect(names(page)).to_have_text(["p320", "p256", "p224", "p192", "p128", "p64"])
    expect(page.locator(".plot .ytitle")).to_have_text("top1")
    assert page.locator(".plot .chart").evaluate("chart => chart.data[0].y") == [50, 60, 70, 80]
    page.get_by_label("Search models").fill("latency_ms<20 top1>=60")
    expect(names(page)).to_have_text(["p192", "p128"])
    expect(page.get_by_text("unknown: 1 model")).to_be_visible()
    page.locator(".list").get_by_role("link", name="SQL").click()
    expect(page.locator(".rows tbody td:first-child")).to_have_text(["p192", "p128"])


@pytest.mark.parametrize("view", ["models", "compare?model=model_0&model=deeper"])
def test_paper_has_every_row_and_column(changing, page, view):
    store, address = changing
    store.add(models.stack("model_0", layers=20), dims={"batch": 1}, tags="a-rather-long-tag")
    for size in range(1, 16 if view == "models" else 0):
        store.add(models.product(f"model_{size}", size))
    page.goto(f"{address}#/{view}")
    page.wait_for_selector(".main-svg")
    cells = page.locator("td").all_text_contents()
    text = printed_text(page)
    assert len(cells) > 200
    assert [cell for cell in cells if "".join(cell.split()) not in text] == []


def test_an_empty_database_gives_a_first_step(page, serving, tmp_path):
    store = Store(tmp_path / "new.duckdb")
    with serving(store.path) as address:
        for view in ("deploy", "console", "models"):
            page.goto(f"{address}#/{view}")
            expect(page.locator(f".{view}-view .command").first).to_have_text(f"graphstore --db {store.path} demo")
        store.add(models.product("fresh", 2))
        expect(names(page)).to_have_text(["fresh"])
        page.goto("about:blank")
