import json
import re
import shutil

import numpy as np
import onnx
import pytest

import glassine
from glassine import insight, ir, ops
from glassine.dtypes import f32
from glassine.ir.viewer import draw, page

ODD_NAME = '</script><!--<b id="markup">{{page.js}} & ü'


def layered(layers, scoped=True):
    """Layers of a product, a Neg and a Relu. The last product waits for the first Neg."""

    def network(x):
        for layer in range(layers):
            product = x @ np.full((8, 8), 0.1 + layer, np.float32)
            x = ops.Relu(negated := -product)
            for value in (product, negated, x):
                value.producer.name = f"/net/layer.{layer}/{value.producer.op}".replace("/", "/" if scoped else "_")
        return x

    graph = ir.trace(network, x=f32[2, 8])
    nodes = [node for node in graph if node.inputs]
    nodes[-3].add_control_predecessor(nodes[1])
    nodes[2].name = ODD_NAME
    return graph


@pytest.fixture(scope="module")
def report():
    return insight.report(glassine.compile(layered(14)), {"x": np.ones((2, 8), np.float32)}, title=ODD_NAME, runs=1)


def data_of(html):
    return json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', html)[1])


def test_the_two_graphs_are_linked_both_ways_and_time_counts_once(report):
    before, after = (picture["boxes"] for picture in data_of(report)["pictures"])
    forward = {(number, link) for number, box in enumerate(before) for link in box["links"]}
    assert forward == {(link, number) for number, box in enumerate(after) for link in box["links"]}
    assert all(box["links"] for box in before if box["op"] != "Input")
    assert sum(box["seconds"] for box in before) == pytest.approx(sum(box["seconds"] for box in after))


def test_what_a_branch_captures_comes_from_outside_it(parse):
    text = """g (float[3] x, bool c) => (float[3] y) {
        n = Neg(x)
        y = If(c) <then_branch = t () => (float[3] a) { a = Exp(n) }, else_branch = e () => (float[3] b) { b = Abs(x) }>
    }"""
    picture, _ = draw(glassine.load(parse(text)), "")
    edges = {(picture.boxes[tail].name, picture.boxes[head].name) for tail, head, _ in picture.edges}
    assert edges == {("x", "N"), ("N", "A"), ("x", "B"), ("A", "Y"), ("B", "Y"), ("c", "Y")}
    assert {box.name: box.scope for box in picture.boxes}["A"] == ("Y: then_branch",)


def test_the_command_writes_the_page_and_never_over_the_model(parse, cli, tmp_path):
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), "model.onnx")
    assert cli("report", "model.onnx", "--runs", 1).status == 0
    assert data_of((tmp_path / "report.html").read_text(encoding="utf-8"))["title"] == "model.onnx"
    assert cli("report", "model.onnx", "-o", "model.onnx").status == 2


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("Chromium is not installed")
    with api.sync_playwright() as playwright:
        try:
            launched = playwright.chromium.launch(executable_path=program)
        except api.Error as error:
            pytest.skip(f"Chromium does not start here: {error}")
        yield launched
        launched.close()


@pytest.fixture
def show(browser):
    """Open HTML in a tab. The test fails if the page has an error or asks for anything."""
    context, complaints = browser.new_context(offline=True, viewport={"width": 1300, "height": 800}), []

    def open_tab(html):
        tab = context.new_page()
        tab.on("pageerror", lambda error: complaints.append(error))
        tab.on("request", lambda request: complaints.append(request.url))
        tab.set_content(html)
        return tab

    yield open_tab
    context.close()
    assert not complaints


def find(tab, text):
    tab.keyboard.press("/")
    tab.keyboard.insert_text(text)
    tab.keyboard.press("Enter")


def test_names_are_text_and_control_edges_are_dashed(show, report):
    tab = show(report)
    find(tab, "markup")
    assert tab.inner_text("aside h2") == tab.title() == ODD_NAME
    assert tab.locator("#markup").count() == 0
    for pane in tab.locator("main svg").all():
        assert pane.locator(".edge.control").first.evaluate("edge => getComputedStyle(edge).strokeDasharray") != "none"


def test_a_choice_shows_in_the_other_graph_and_in_the_charts(show, report):
    tab = show(report)
    find(tab, "layer.5/Relu")
    assert tab.locator("main .linked title").all_text_contents() == ["/net/layer.5/MatMul"]
    assert tab.locator(".span.chosen").count() == tab.locator(".dot.chosen").count() == 1

    tab.locator(".span", has_text="/net/layer.7/MatMul").dispatch_event("click")
    linked = tab.locator("main .linked title").all_text_contents()
    assert linked == [f"/net/layer.7/{op}" for op in ("MatMul", "Neg", "Relu")]


def test_scopes_open_and_close_by_keyboard_and_by_pointer(show, report):
    tab = show(report)
    find(tab, "layer.5/Neg")
    chosen = tab.locator("main .item.chosen")
    tab.keyboard.press("ArrowDown")
    assert tab.inner_text("aside h2") == "/net/layer.5/Relu"
    tab.keyboard.press("ArrowLeft")
    assert (tab.inner_text("aside h2"), chosen.get_attribute("aria-expanded")) == ("layer.5", "false")
    tab.keyboard.press("ArrowRight")
    assert chosen.get_attribute("aria-expanded") == "true"
    chosen.locator("text").dblclick()
    assert chosen.get_attribute("aria-expanded") == "false"


def test_the_page_follows_the_system_theme_until_told_otherwise(show, report):
    def is_dark():
        return int(re.search(r"\d+", tab.evaluate("getComputedStyle(document.body).backgroundColor"))[0]) < 128

    tab = show(report)
    assert not is_dark()
    tab.emulate_media(color_scheme="dark")
    assert is_dark()
    tab.click("#theme")
    assert not is_dark()


def test_a_large_graph_without_scopes_draws_only_a_part_of_itself(show):
    tab = show(page("large", [draw(layered(2200, scoped=False), "Graph")[0]]))
    for layer in (5, 1100, 2199):
        find(tab, f"layer.{layer}_Neg")
        assert tab.locator(".item.chosen title").text_content() == f"_net_layer.{layer}_Neg"
        assert tab.locator(".item").count() <= 250


def test_a_graph_displays_itself_in_a_notebook(show):
    frame = show(layered(2)._repr_html_()).frame_locator("iframe")
    frame.locator(".item", has_text="/net/layer.1/Neg").dispatch_event("click")
    assert frame.locator("aside h2").inner_text() == "/net/layer.1/Neg"
