"""The HTML report, in headless browsers."""

import re
from contextlib import contextmanager

import pytest

from graphstore import GraphBuilder, write_report
from graphstore.report.html.detail import model_blocks
from tests.browsing import ENGINES, PHONE, WIDE, launched, printed_text, watched_page
from tests.explorer.models import WIDTH, stack
from tests.report import zoo


@pytest.fixture(scope="module", params=ENGINES)
def browser(request):
    with launched(request.param) as opened:
        yield opened


@contextmanager
def opened(browser, path, width=WIDE):
    with watched_page(browser, path.as_uri(), width) as page:
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]", timeout=120_000)
        yield page


def card(page, title):
    return page.locator(f".card:has(h3:text-is('{title}'))").first


def sql_of(card):
    return card.locator("pre").text_content()


def filter_by(page, text):
    page.fill("#filter", text)
    page.wait_for_selector("body[data-drawn]")


def names(page):
    return page.locator("#totals tbody tr:visible td:first-child").all_text_contents()


def test_charts_are_drawn_and_the_table_works(browser, store, tmp_path):
    store.sweep("small", dims={"seq": [2, 8]})
    with opened(browser, write_report(store, tmp_path / "r.html", baseline="small")) as page:
        assert page.locator(".chart").count() == page.locator(".chart:has(.main-svg)").count() == 6 + 2 * 5
        column = page.locator("#totals th").all_text_contents().index("MACs")
        cells = page.locator(f"#totals td:nth-child({column + 1})").all()
        shown = {name: cell.get_attribute("title") for name, cell in zip(names(page), cells)}
        exact = {name: str(macs) for name, macs in store.sql("SELECT model, macs FROM model_summary")}
        assert shown == exact | {"partial": f"at least {4 * 8 * 16}"}
        assert shown["huge"] == str(zoo.HUGE_MACS)
        assert cells[names(page).index("partial")].text_content().startswith(f"≥ {4 * 8 * 16}")

        header = page.locator("#totals th").nth(column)
        header.click()
        # The lower bound of "partial" equals the total of "small".
        assert names(page) == ["huge", "long", "wide", "small", "partial"]
        header.click()
        assert names(page) == ["small", "partial", "wide", "long", "huge"]
        filter_by(page, "PAIR")
        assert names(page) == ["small", "wide"]
        assert card(page, "Op-family mix").locator(".ytick").all_text_contents() == ["small", "wide"]
        assert card(page, "FLOPs against params").locator(".point").count() == 2
        for text, expected in {"seq=100": [], "seq=1000": ["long"], "": ["partial"]}.items():
            page.set_checked("#partial", not text)
            filter_by(page, text)
            assert names(page) == expected
        assert card(page, "Op-family mix").locator(".ytick").all_text_contents() == ["partial (partial)"]

        page.select_option("select[aria-label=Roofline]", "h100-sxm")
        page.get_by_text("float8e4m3fn").wait_for()
        assert "roofline_totals('h100-sxm')" in sql_of(card(page, "Roofline"))
        for sql in page.locator("details pre").all_text_contents():
            store.sql(sql)
        modules = store.sql(sql_of(card(page.locator("#model-0"), "Cost by module"))).to_dicts()
        assert (modules[0]["known_flops"], modules[0]["share"]) == (2 * 4 * 8 * 16, 1)


def test_two_models_get_their_diff_and_fit_a_phone(browser, store, tmp_path):
    with opened(browser, write_report(store, tmp_path / "r.html", tags="pair"), width=PHONE) as page:
        nodes = card(page, "Nodes")
        assert nodes.locator("td").last.text_content().startswith("output 1x4x16 → 1x4x48")
        assert [row[:4] for row in store.sql(sql_of(nodes))] == [tuple(nodes.locator("td").all_text_contents())]
        assert len(store.sql(sql_of(card(page, "Inputs, outputs and opsets")))) == 1
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        changes = card(page, "Changes by op")
        traffic = [4 * (4 * 8 + 8 * columns + 4 * columns) for columns in (16, 48)]
        assert store.sql(sql_of(changes)).rows == [("MatMul", 1, 1, 2 * 4 * 8 * 16, 2 * 4 * 8 * 48, *traffic)]
        assert changes.locator("td").all_text_contents()[:5] == ["MatMul", "1", "1", "1.02 k", "3.07 k"]
        totals = card(page, "Totals")
        totals.get_by_role("button", name="ratio").click()
        assert totals.locator("tbody tr").first.locator("td").last.text_content() == "3.00x"
        page.locator("#totals").evaluate("table => table.parentElement.scrollBy(200, 0)")
        heading, name = (page.locator(f"#totals {cell}").first.bounding_box() for cell in ("th", "td"))
        assert heading["x"] == name["x"]


def test_the_printed_page_has_every_model_and_changed_node(browser, store, tmp_path):
    store.add(stack("few", layers=1), dims={"batch": 1}, tags="stacks")
    store.add(stack("many", layers=12), dims={"batch": 1}, tags="stacks")
    with opened(browser, write_report(store, tmp_path / "r.html", tags="stacks", max_detailed=0)) as page:
        cells = page.locator("#totals td, #diff + .grid td").all_text_contents()
        text = printed_text(page)
    assert len(cells) > 11 * 4 * 4
    assert [cell for cell in cells if "".join(cell.split()) not in text] == []


def test_near_models_with_long_names_are_told_apart_and_fit_on_paper(browser, store, tmp_path):
    if browser.browser_type.name != "chromium":
        pytest.skip("Playwright emulates media only in Chromium")
    for size, columns in (("base", 1000), ("large", 1004)):
        name = f"an-organisation_with_a_long_name_{size}_finetuned_on_a_long_list_of_data_sets"
        zoo.add(store, name, zoo.linear(columns), dims={"seq": 4}, tags="near")
    ops = (
        "Abs Acos Asin Atan Ceil Cos Cosh Elu Erf Exp Floor Log Neg Relu Round Selu Sign Sin Sinh Sqrt Tan Tanh".split()
    )
    builder = GraphBuilder("varied")
    x = builder.input("x", [1])
    for op in ops:
        x = builder.op(op, x)
    store.add(builder.build(), tags="near")
    with opened(browser, write_report(store, tmp_path / "r.html", tags="near", max_detailed=0)) as page:
        first, second, _ = card(page, "Op-family mix").locator(".ytick").all_text_contents()
        assert "large" in first and "base" in second
        plot = card(page, "FLOPs against params")
        assert min(plot.locator(".xtick").count(), plot.locator(".ytick").count()) >= 2
        one, other = (point.bounding_box()["y"] for point in plot.locator(".point").all())
        assert abs(one - other) < 2

        def brightness():
            return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).color"))[0])

        page.emulate_media(color_scheme="dark")
        assert brightness() > 200
        # A4 is 210 mm wide, less two margins of 12.
        page.set_viewport_size({"width": (paper := int(186 / 25.4 * 96)), "height": 900})
        page.emulate_media(media="print")
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        assert brightness() < 60
        edges = page.locator("table, .main-svg").evaluate_all("all => all.map(e => e.getBoundingClientRect().right)")
        assert max(edges) <= paper
        bands = [
            band.locator(".xtick").all_text_contents()
            for band in card(page, "Operators by model").locator(".chart").all()
        ]
        assert len(bands) == 2 and sorted(bands[0] + bands[1]) == sorted([*ops, "MatMul"])


def test_names_stay_text(browser, hostile_store, tmp_path):
    with opened(browser, write_report(hostile_store, tmp_path / "r.html")) as page:
        expected = {name.replace("\x1b", "\\x1b") for name in zoo.HOSTILE_NAMES}
        assert set(names(page)) == set(page.locator("article h2").all_text_contents()) == expected
        assert {"<b>%{x}</b> &amp; $a$", '<a href="x">a"b</a>'} <= set(page.locator(".ytick").all_text_contents())
        assert page.locator("main img, .chart a").count() == 0


def test_it_says_which_models_have_detail(store, tmp_path):
    page = write_report(store, tmp_path / "r.html", max_detailed=1).read_text()
    assert page.count("<article") == 1
    assert '1 of 5 models have a section of their own, the costliest: <a href="#model-0">huge</a>' in page


def test_a_long_list_of_blocks_is_one_tile(store):
    store.add(stack(layers=30), dims={"batch": 1})
    tiles = next(model_blocks(store, store.summary("stack").to_dicts()[0]))
    flops = {row["module"]: row["known_flops"] for row in store.sql(tiles.sql).to_dicts()}
    assert flops["layers.*.mlp.up"] == 30 * 2 * WIDTH**2 and "layers.0" not in flops


def test_a_page_of_too_many_models_holds_the_costliest_and_says_so(demo_store, tmp_path, monkeypatch):
    monkeypatch.setattr("graphstore.report.html.page._MAX_MODELS", 2)
    page = write_report(demo_store, tmp_path / "r.html", tags="demo", baseline="bilstm").read_text()
    assert "5 more are left out" in page
    assert ["llama3_8b" in page, "bilstm" in page, "resnet50" in page] == [True, True, False]
