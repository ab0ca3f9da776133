"""The HTML report, in headless Chromium."""

import re
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import tracediff
from tests.probe.test_command import GATHER
from tests.reports.runs import (
    ODD_NAMES,
    chain,
    compared,
    dumped,
    one_element,
    one_sunk,
    tripled,
    unwrapped,
)
from tests.steps.decoders import PROMPT, generate, optimum_decoder, write_steps
from tests.support.backend import run_onnxruntime
from tests.support.cli import tracediff_command
from tests.support.models import make_model, node, normal, small_cnn
from tracediff.core.report import Evidence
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

    def open_page(text=None, address="", **options):
        if text:
            path.write_text(text, encoding="utf-8")
        page = browser.new_page(**options)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: requests.add(request.url.partition("#")[0]))
        page.goto(path.as_uri() + address)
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
        ((1, 300, 70, 50), "[0,100,0,0]"),
        ((1, 1000, 901), "[0,333,300]"),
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


def test_the_wrong_channels_can_be_chosen(visit):
    def two_channels(y, *_):
        y[0, 0, 0, 3], y[0, 5, 2, :3] = np.nan, 7
        return y

    page = visit(to_html(compared({"tanh_out": two_channels})))
    error_map, channel = page.locator(".maps canvas").last, page.get_by_label("Channel")
    assert channel.locator("option").all_inner_texts()[1:] == [
        "[0,0,:,:] · 1 wrong",
        "[0,5,:,:] · 3 wrong",
    ]
    assert "NaN" in page.inner_text(".worst")
    painted = [error_map.evaluate(COUNT_PAINTED)]
    for index in 2, 0:
        channel.select_option(index=index)
        painted.append(error_map.evaluate(COUNT_PAINTED))
    assert 0 < painted[0] < painted[1] < painted[2]
    channel.select_option(index=2)
    assert page.locator(".scale").first.inner_text().startswith("≤")
    assert "have the full colour" in page.inner_text(".heatmaps .readout")


def test_the_last_three_of_384_columns_are_shown_close_up(visit):
    def tail(y, *_):
        y[..., -3:] += 0.01
        return y

    page = visit(to_html(compared({"y": tail}, chain(["y"], shape=(1, 32, 384)))))
    error_map = page.locator(".maps canvas").last
    assert "Columns 368 to 383 only" in page.inner_text(".heatmaps .readout")
    area = error_map.evaluate("canvas => 4 * canvas.width * canvas.height")
    assert error_map.evaluate(COUNT_PAINTED) > area / 8
    page.get_by_label("View", exact=True).select_option("The whole tensor")
    error_map.press("ArrowRight")
    assert page.inner_text(".heatmaps .readout").startswith("[0,0,381:384]")


def test_a_cause_has_a_link_and_back_stays_in_the_report(visit):
    report = compared(dict.fromkeys(ODD_NAMES, tripled), chain(ODD_NAMES))
    page = visit(to_html(report))
    page.get_by_label("Cause", exact=True).select_option(index=1)
    page = visit(address=page.get_by_text("Link to this cause").get_attribute("href"))
    assert page.locator(":focus .facts code").first.inner_text() == ODD_NAMES[1]
    page.locator(".finding .around button.name").last.click()
    assert page.locator(":focus .facts code").first.inner_text() == ODD_NAMES[2]
    page.go_back()
    page.wait_for_selector("select[aria-label=Cause] :nth-child(2):checked", state="attached")


def test_the_first_screen_has_the_next_step_and_the_terminals_figures(visit):
    result = tracediff_command(*dumped({"conv2_out": one_sunk}), "--html", "report.html")
    page = visit()
    assert page.locator("#summary .command").all_inner_texts() == [
        "tracediff repro traces/net.h5 dump -o bug/",
        "-f continue",
    ]
    assert "Start with conv2 (Conv)" in page.inner_text("#summary")
    result = tracediff_command(
        *dumped({"conv2_out": one_sunk}), "-f", "continue", "--html", "report.html"
    )
    page = visit()
    drift = re.search(r"softmax_out is (\S+) off", result.stdout)[1]
    assert drift in page.inner_text("#summary")
    assert page.locator("#rows tr:last-child .number").nth(1).inner_text() == drift


def test_nothing_is_cut_off_without_a_way_to_the_rest(visit):
    feeds = {f"x{k}": normal(3, 4, seed=k) for k in range(9)}
    names = [f"t{k}" for k in range(60)]
    nodes = [node("Split", ["x0"], ["a", "b"], axis=1, num_outputs=2), node("Sum", feeds, ["sum"])]
    nodes += [node("Tanh", ["sum"], [name]) for name in names]
    model = make_model(nodes, feeds, ["a", "b", *names])
    report = compared(dict.fromkeys(["sum", *names], one_element), (model, feeds))
    for count, cause in enumerate(report.causes):
        cause.explanation, cause.is_reproduced = str(count), True
    report.ranking = report.causes
    page = visit(to_html(report))
    card = page.locator(".finding").first
    card.get_by_text("3 inputs left").click()
    card.get_by_text("54 readers left").click()
    assert card.locator(".box").count() == 9 + 1 + 60
    assert "node 2 of 62" in card.inner_text()
    assert page.locator("#rows td:first-child").all_inner_texts()[:3] == ["1", "1", "2"]
    page.locator("#index").get_by_text("53 findings left").click()
    assert page.locator("#index li").count() == 61
    page.locator("#ranking").get_by_text("51 nodes left").click()
    page.locator("#ranking button.name").last.click()
    assert "t59" in focused(page)
    assert page.locator(":focus .worst td").first.inner_text() == "[1,0]"
    page.click("#next")
    assert focused(page) == "t47"
    assert page.locator(":focus").bounding_box()["y"] > 0
    page.fill("#search", "x7")
    assert listed(page) == ["sum"]


def test_integers_and_booleans_are_drawn_exactly(visit):
    feeds = {"x": np.arange(6).reshape(2, 3) + 2**60, "b": np.ones(5, bool)}
    model = make_model([node("Neg", ["x"], ["y"]), node("Not", ["b"], ["z"])], feeds, ["y", "z"])
    page = visit(to_html(compared({"y": one_element, "z": one_element}, (model, feeds))))
    assert page.locator(".worst td").all_inner_texts() == [
        *("[0,2]", str(-(2**60) - 2), str(-(2**60) - 1), "1"),
        *("[1]", "False", "True", "1"),
    ]
    page.locator("canvas").nth(2).press("ArrowRight")
    readout = page.locator(".heatmaps .readout").first.inner_text()
    assert f"expected {-(2**60) - 2} · actual {-(2**60) - 1} · error 1" in readout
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
    assert "incomplete" in repr(empty)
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
    page.frame_locator("iframe").get_by_text("Link to this cause").click()
    assert ODD_NAMES[1] in page.frame_locator("iframe").locator(":focus").inner_text()


def test_large_causes_keep_the_page_under_five_megabytes():
    names = [f"t{number}" for number in range(24)]
    report = compared(dict.fromkeys(names, tripled), chain(names, shape=(1, 12, 197, 197)))
    assert len(report.causes) == 24
    assert len(to_html(report).encode()) < 5_000_000


def test_drawing_a_large_tensor_takes_little_memory():
    report = compared({"y": one_element}, chain(["y"]))
    expected = np.ones((2500, 10_000), np.float32)
    actual = one_element(expected.copy())
    report.causes[0].evidence = Evidence(expected, actual, expected != actual)
    tracemalloc.start()
    page = to_html(report)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "[833,3333]" in page
    assert peak < expected.nbytes / 4


def test_the_page_shows_a_shortcut_the_profile_and_the_baseline(visit):
    def in_fp16(y, x, w, b):
        return x @ w.astype(np.float16).astype(np.float32).T + b.astype(np.float16)

    arguments = "-f", "continue", "--html", "report.html", "--baseline", "known.txt"
    faults = {"conv1_out": one_element, "conv2_out": one_element, "tanh_out": one_element}
    tracediff_command(*dumped(faults), *arguments, "--update-baseline")
    faults = {"conv1_out": one_element, "conv2_out": tripled, "dense_out": in_fp16}
    tracediff_command(*dumped(faults), *arguments)
    page = visit()
    summary = unwrapped(page.inner_text("#summary"))
    assert "profile float32 tensors and arithmetic" in summary
    assert "1 cause in the baseline, now right: tanh_out" in summary
    assert "shortcut weights stored in fp16" in summary
    assert "Start with conv2 (Conv)" in summary
    assert "--allow fp16-weights" in page.locator("#summary .command").all_inner_texts()
    worse, _, known = page.locator(".finding").all_inner_texts()
    assert known.startswith("✗ known")
    assert "has it smaller" in worse
    assert re.fullmatch(r"\d{4}-\d\d-\d\d .*", page.inner_text("time"))


def test_the_page_lists_the_nodes_that_a_backend_refuses(visit):
    def without_tanh(path):
        model = onnx.load(path)
        if any(one.op_type == "Tanh" for one in model.graph.node):
            raise RuntimeError("no <b>Tanh</b> here")
        return lambda feeds: run_onnxruntime(model, feeds)

    model, feeds = small_cnn()
    page = visit(to_html(tracediff.compare(model, inputs=feeds, runtime=without_tanh)))
    cells = page.locator("#faults td").all_inner_texts()
    assert cells[:4] == ["refused", "alone", "Tanh", "tanh"]
    assert "no <b>Tanh</b> here" in cells[4]
    page.click("#faults button.name")
    assert focused(page) == "tanh_out"


def test_the_page_has_a_row_for_each_step(visit):
    def late_position(step, feeds, last):
        feeds["position_ids"] = feeds["position_ids"] + (step == 2)

    decoder = optimum_decoder()
    trace = tracediff.record(decoder, {"input_ids": PROMPT}, "decoder.h5", steps=4)
    write_steps(Path("out"), generate(decoder, trace.inputs, 4, late_position))
    page = visit(to_html(tracediff.compare(trace, "out")))
    outcomes = page.locator("#steps td:nth-child(2)").all_inner_texts()
    assert outcomes == ["passed", "passed", "failed", "not reached"]
    page.click("#steps button.name")
    assert "step 2: position_ids" in focused(page)


def test_a_probe_gets_its_tables_with_or_without_scripts(visit):
    nodes = [node("Relu", ["x"], ["r"]), node("Gather", ["r", "i"], ["y"])]
    onnx.save(make_model(nodes, {"x": normal(4, 6)}, weights={"i": np.array([0, 2])}), "net.onnx")
    tracediff_command("probe", "net.onnx", "--runtime", GATHER, "--html", "report.html")
    for has_scripts in True, False:
        page = visit(java_script_enabled=has_scripts)
        assert "failed" in page.inner_text("h1")
        assert "negative indices" in page.inner_text("#findings")
        cells = page.locator("#operators td:nth-child(-n+2)").all_inner_texts()
        assert cells == ["Gather", "wrong", "Relu", "right"]
