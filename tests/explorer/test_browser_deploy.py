"""The Deploy screen, in a browser."""

import json
import multiprocessing
import shlex
import time

import pytest

from tests.browsing import PHONE, press
from tests.support import contents_of

expect = pytest.importorskip("playwright.sync_api").expect
CONFIG = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16", "vocab_size": 1024,
    "hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_hidden_layers": 2,
}  # fmt: skip


def test_layouts_are_found_and_their_commands_run(page, serving, store, run, tmp_path):
    (config := tmp_path / "tiny.json").write_text(json.dumps(CONFIG))
    store.ingest(config, dims={"seq": 8})
    before = contents_of(store)
    page.set_viewport_size({"width": PHONE, "height": 800})
    with serving(store.path) as address:
        page.goto(f"{address}#/deploy")
        page.get_by_role("checkbox", name="l40s").check()
        for label, text in {"Users at once": "4", "At most": "2", "Weights": "bf16", "Next token": "50"}.items():
            page.get_by_label(label).fill(text)
        page.get_by_role("textbox", name="l40s").fill("1.5")
        press(page, "Find layouts")
        press(page, "Stop")
        expect(page.get_by_text("Stopped.", exact=True)).to_be_visible()
        while multiprocessing.active_children():
            time.sleep(0.05)
        press(page, "Find layouts")
        expect(page.locator(".layout h3")).to_contain_text(["1 × l40s", "2 × l40s"], timeout=120_000)
        best = page.locator(".layout").first
        # Keys and values of 2 layers, for 4 users of 1,024 + 256 tokens, 512 wide at 2 bytes.
        expect(best).to_contain_text(f"KV cache {2 * 2 * 4 * 1280 * 512 * 2 / 2**20:.1f} MiB")
        expect(page.locator(".layout:has-text('price') dd:first-of-type").first).to_have_text("1.5")
        expect(page.locator(".scatterlayer .point")).to_have_count(2)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE
        page.get_by_label("Users at once").fill("5")
        expect(page.get_by_text("These are for the earlier choices")).to_be_visible()
        size, _, derive = (shlex.split(text)[3:] for text in page.locator(".command").all_text_contents())
        page.goto("about:blank")
    assert contents_of(store) == before
    assert "l40s" in run(*size).stdout
    assert "added tiny@" in run(*derive).output
