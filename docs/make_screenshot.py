"""Make docs/report.png: the HTML report of the built-in resnet with one Conv padded wrongly.

Needs the `dev` extra, and chromium on PATH.
"""

import io
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

import tracediff
from tracediff.models.places.resnet import build_resnet18

PICTURE = Path(__file__).with_name("report.png")
FAULTY_TENSOR = "layer2_0/conv1"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def write_report(folder):
    trace = tracediff.record("resnet", path=folder / "traces/resnet.h5")
    faulty = build_resnet18()
    conv = next(node for node in faulty.graph.node if FAULTY_TENSOR in node.output)
    next(attribute for attribute in conv.attribute if attribute.name == "pads").ints[:] = 0, 0, 2, 2
    tracediff.record(faulty, trace.inputs, folder / "outputs/resnet", runtime="onnxruntime")
    command = [sys.executable, "-m", "tracediff", "compare", "-f", "continue"]
    status = subprocess.run([*command, "--html", "report.html"], cwd=folder).returncode
    if status != 1:
        sys.exit(f"compare should have found the fault, and gave status {status}")
    return folder / "report.html"


def photograph(report):
    chromium = shutil.which("chromium") or sys.exit("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1100, "height": 1600}, color_scheme="light")
        page.goto(report.as_uri())
        finding = page.locator(".finding").bounding_box()
        clip = {"x": 0, "y": 0, "width": 1100, "height": finding["y"] + finding["height"] + 14}
        return Image.open(io.BytesIO(page.screenshot(clip=clip)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        picture = photograph(write_report(Path(folder)))
    picture.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1).save(PICTURE)
