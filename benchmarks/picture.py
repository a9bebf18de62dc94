"""Take the manual's picture of a report: `python -m benchmarks.picture docs/report.png`. It needs Chromium."""

import io
import shutil
import sys

from PIL import Image
from playwright.sync_api import sync_playwright

import glassine
from benchmarks.workloads import WORKLOADS
from glassine.insight import report


def main(target: str) -> None:
    """Show MiniLM with one node of a fused activation chosen."""
    workload = WORKLOADS["minilm-128"]
    page = report(glassine.compile(workload.path(), threads=2), workload.feed(), title="minilm.onnx", runs=100)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 1240, "height": 760})
        tab.set_content(page)
        tab.fill("#search", "layer.1 Erf")
        tab.keyboard.press("Enter")
        tab.evaluate("document.activeElement.blur()")
        picture = Image.open(io.BytesIO(tab.screenshot())).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(target, optimize=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
