import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from cspbench.report import compare, figures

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


def test_each_row_has_its_own_numbers_on_the_shared_heat_map(make):
    make(), make(answer="max")
    (group,) = compare().groups
    plots = figures.Plots(group, "em")
    for row in group.rows:
        axes = next(plots.of_row(row)).figure.axes[0]
        matrix = [x for step in row.setup.matrix["em"] for x in step]
        assert [x.get_text() for x in axes.texts] == [
            "" if x is None else f"{x:.0f}" for x in matrix
        ]
        assert axes.get_title() == row.label


def test_no_time_is_plotted_for_a_shared_device(make, amend):
    def plotted():
        _, cost = figures.Plots(compare().groups[0], "em").of_group()
        return {
            x.get_xlabel(): [f"{y.get_xdata()[0]:.0f}" for y in x.lines] for x in cost.figure.axes
        }

    amend(make(answer="max").path, environment={"shared_device": True})
    assert "Minutes" not in plotted()
    amend(make().path, cost={"seconds": 120.0})
    assert plotted()["Minutes"] == ["2", "nan"]


def test_figures_are_written_for_a_paper(make, command):
    make("routed", answer="$\\frac{$/../x", order=[2, 0])
    assert command("compare", "--figures=plots").status == 0
    for suffix, magic in (("pdf", b"%PDF"), ("png", b"\x89PNG")):
        files = sorted(Path("plots").glob(f"*.{suffix}"))
        kinds = sorted(file.stem.rpartition("-")[2] for file in files)
        assert kinds == ["cost", "gamma", "matrix", "routing", "stream"]
        assert all(file.read_bytes().startswith(magic) for file in files)
