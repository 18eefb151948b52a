import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_the_page_in_a_browser(make, command, hostile):
    make("routed", answer="max"), make(answer=hostile), make(), make("told")
    assert command("compare", "--against=fixed", "--output=report.html").status == 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page, events = browser.new_page(offline=True), []
        for name in ("request", "dialog", "pageerror", "console"):
            page.on(name, lambda x, name=name: events.append((name, getattr(x, "url", str(x)))))
        page.goto(address := Path("report.html").absolute().as_uri())

        def ranked():
            return page.locator(".sheet").first.locator("td:nth-child(4)").all_inner_texts()

        assert ranked() == ["44.4 / 44.4", "11.1 / 11.1", "0.0 / 0.0", "44.4 / 44.4"]
        header = page.get_by_role("button", name="ACC_a").first
        header.click(), header.click()
        assert ranked() == ["0.0 / 0.0", "11.1 / 11.1", "44.4 / 44.4", "44.4 / 44.4"]

        # Two plots of the group, four matrices, and two of routing.
        assert page.evaluate("[...document.images].map(x => x.naturalWidth > 0)") == [True] * 8
        page.locator("summary").nth(2).click()
        wrong = page.locator("details[open] tbody tr").first.locator("td").all_text_contents()
        assert wrong[2:] == [
            "give the top price",
            "SELECT max(price) FROM items",
            f"SELECT {hostile}(price) FROM items",
        ]
        assert events == [("request", address)]
        browser.close()


def test_figures_are_written_for_a_paper(make, command):
    make("routed", answer="$\\frac{$/../x", order=[2, 0])
    assert command("compare", "--figures=plots").status == 0
    for suffix, magic in (("pdf", b"%PDF"), ("png", b"\x89PNG")):
        files = sorted(Path("plots").glob(f"*.{suffix}"))
        kinds = sorted(file.stem.rpartition("-")[2] for file in files)
        assert kinds == ["cost", "gamma", "matrix", "routing", "stream"]
        assert all(file.read_bytes().startswith(magic) for file in files)
