"""The HTML report, in headless Chromium."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.reports.runs import (
    ODD_NAMES,
    chain,
    compared,
    dumped,
    one_element,
    one_nan,
    one_sunk,
    tripled,
)
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node
from tracediff.reports.html import to_html

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
COUNT_PAINTED = """canvas => {
    const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
    copy.drawImage(canvas, 0, 0);
    return copy.getImageData(0, 0, canvas.width, canvas.height).data.filter(Boolean).length;
}"""


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def visit(browser):
    """Opens report.html, or a page's text. No page may log anything or ask for another file."""
    complaints, requests = [], set()
    path = Path("report.html").absolute()

    def open_page(text=None, **options):
        if text:
            path.write_text(text, encoding="utf-8")
        page = browser.new_page(**options)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: requests.add(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert complaints == []
    assert requests == {path.as_uri()}


def listed(page):
    return page.locator("#rows .wide").all_inner_texts()


def focused(page):
    return page.locator(":focus").inner_text()


def test_the_chart_leads_to_tensors_and_the_table_filters_and_sorts(visit):
    command = dumped({"conv2_out": one_sunk})
    tracediff_command(*command, "-f", "continue", "--html", "report.html")
    page = visit()
    assert "1 cause" in page.inner_text("h1")
    page.click("#chart .marker")
    assert "conv2_out" in focused(page)
    assert "1 of 240 elements" in focused(page)
    page.click(
        "#chart", position={"x": page.locator("#chart").bounding_box()["width"] - 30, "y": 50}
    )
    assert focused(page) == "softmax_out"
    assert "conv2_out" in page.inner_text("#rows .details")

    page.fill("#search", "CONV")
    assert listed(page) == ["conv1_out", "conv2_out"]
    page.select_option("#verdict-filter", "match")
    assert listed(page) == ["conv1_out"]
    page.click("[data-verdict=inherited]")
    assert len(listed(page)) == 6
    page.select_option("#op-filter", "Gemm")
    assert listed(page) == ["dense_out"]
    page.select_option("#op-filter", "")
    page.select_option("#verdict-filter", "")
    page.click("[data-sort=local]")
    assert listed(page)[0] == "conv2_out"


def test_the_keyboard_reaches_a_tensor_and_the_theme(visit):
    page = visit(to_html(compared({"conv2_out": one_element})), color_scheme="dark")
    background = "getComputedStyle(document.body).backgroundColor"
    dark = page.evaluate(background)
    for key in "Tab", "Enter", "Tab", "ArrowDown", "ArrowRight", "Enter":
        page.keyboard.press(key)
    assert page.evaluate(background) != dark
    assert focused(page) == "add_out"


@pytest.mark.parametrize(
    ("shape", "cell"),
    [
        ((1, 300, 70, 50), "[0,100,0:"),
        ((1, 1000, 901), "[0,329:336,300:306]"),
        ((1, 1001, 1, 1), "[0,333,0,0]"),
        ((), "[]"),
    ],
)
def test_one_wrong_element_shows_in_the_heatmap(visit, shape, cell):
    model = chain(["y"], shape=shape)
    page = visit(to_html(compared({"y": one_element}, model)))
    error_map = page.locator(".maps canvas").last
    assert error_map.evaluate(COUNT_PAINTED) > 500
    error_map.press("ArrowRight")
    readout = page.inner_text(".heatmaps .readout")
    assert readout.startswith(cell)
    assert readout.endswith("error 1 · wrong")
    index = np.unravel_index(int(np.prod(shape)) // 3, shape)
    assert page.locator(".worst td:first-child").all_inner_texts() == [
        f"[{','.join(map(str, index))}]"
    ]
    assert page.locator(".histogram rect.cause").all_text_contents() == ["1 wrong"]


def test_the_channel_can_be_chosen(visit):
    page = visit(to_html(compared({"tanh_out": one_nan})))
    error_map, channel = page.locator(".maps canvas").last, page.get_by_label("Channel")
    assert channel.input_value() == "[0,0,:,:] · 1 wrong"
    assert "NaN" in page.inner_text(".worst")
    channel.select_option("[0,5,:,:] · 0 wrong")
    assert error_map.evaluate(COUNT_PAINTED) == 0
    channel.select_option(index=0)
    assert error_map.evaluate(COUNT_PAINTED) > 0


def test_integers_and_booleans_are_drawn_exactly(visit):
    feeds = {"x": np.arange(6).reshape(2, 3) + 2**60, "b": np.ones(5, bool)}
    model = make_model([node("Neg", ["x"], ["y"]), node("Not", ["b"], ["z"])], feeds, ["y", "z"])
    page = visit(to_html(compared({"y": one_element, "z": one_element}, (model, feeds))))
    assert page.locator(".worst td").all_inner_texts() == [
        *("[0,2]", str(-(2**60) - 2), str(-(2**60) - 1), "1"),
        *("[1]", "False", "True", "1"),
    ]
    assert all(canvas.evaluate(COUNT_PAINTED) for canvas in page.locator("canvas").all()[2::3])


def test_names_stay_text(visit):
    report = compared(dict.fromkeys(ODD_NAMES, tripled), chain(ODD_NAMES))
    report.model = report.actual = ODD_NAMES[0]
    report.notes += ODD_NAMES
    report.problems += ODD_NAMES
    page = visit(to_html(report))
    assert listed(page)[:3] == ODD_NAMES[:3]
    assert ODD_NAMES[0] in page.inner_text("h1")
    assert page.locator("#injected").count() == 0


def test_a_run_with_nothing_to_draw_says_why(visit):
    report = compared({"y": lambda y, x: y[:2]}, chain(["y"]))
    assert report.causes[0].mismatch.form in visit(to_html(report)).inner_text(".finding")
    empty = replace(report, tensors=[], drift=[], problems=["nothing was compared"])
    page = visit(to_html(empty))
    assert "incomplete" in page.inner_text("h1")
    assert "nothing was compared" in page.inner_text(".alert")


def test_ten_thousand_tensors_make_a_small_document(visit):
    report = compared({"conv2_out": one_element})
    report.tensors = [
        replace(tensor, name=f"{tensor.name}{copy}", explanation=str(copy), is_reproduced=True)
        for copy in range(1000)
        for tensor in report.tensors
    ]
    page = visit(to_html(report))
    assert page.locator("*").count() < 8000
    page.fill("#search", "conv2_out999")
    page.click("#rows .wide button")
    page.get_by_text("Open the finding").click()
    assert "conv2_out999" in focused(page)


def test_without_scripts_the_page_gives_the_text(visit):
    page = visit(to_html(compared({"conv2_out": one_element})), java_script_enabled=False)
    assert "1 of 240 elements" in page.inner_text("main")


def test_a_report_draws_itself_in_a_notebook(visit):
    report = compared({ODD_NAMES[1]: tripled}, chain(ODD_NAMES))
    page = visit('<meta charset="utf-8">' + report._repr_html_())
    assert page.frame_locator("iframe").locator(".finding h2 .name").inner_text() == ODD_NAMES[1]
    assert page.locator("#injected").count() == 0


def test_large_causes_keep_the_page_under_five_megabytes():
    names = [f"t{number}" for number in range(24)]
    report = compared(dict.fromkeys(names, tripled), chain(names, shape=(1, 12, 197, 197)))
    assert len(report.causes) == 24
    assert len(to_html(report).encode()) < 5_000_000
