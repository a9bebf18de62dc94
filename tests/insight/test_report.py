import functools
import itertools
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


def edited(html, edit):
    """Return the same page with other data, for a test that must not depend on what was measured."""
    data = data_of(html)
    edit(data)
    return page(data.pop("title"), data.pop("pictures"), **data)


def wide():
    """A scope far wider than the window, of 12 arms with 5 nodes each, and then a narrow one."""

    def named(name, value):
        value.producer.name = name
        return value

    def chain(scope, x):
        return functools.reduce(lambda x, at: named(f"{scope}/Neg_{at}", -x), range(5), x)

    def network(x):
        arms = [chain(f"/wide/a_rather_long_arm.{arm}", x) for arm in range(12)]
        return chain("/tail", named("/wide/Concat", ops.Concat(*arms, axis=0)))

    return ir.trace(network, x=f32[2])


FLOW = """g (float[4, 4] x, bool c, int64 trips, int64 none) => (float[4, 4] y)
    <float[4] embedding_scale = {1, 2, 3, 4}, float[1] spare_weight = {7}> {
    scaled = Mul(x, embedding_scale)
    picked = If(c) <
        then_branch = t () => (float[4, 4] taken) { taken = MatMul(scaled, scaled) },
        else_branch = e () => (float[4, 4] passed) {
            turned = Softmax(scaled)
            same = Identity(turned)
            passed = MatMul(same, x)
        }>
    offset = Constant<value = float[4] {5, 6, 7, 8}>()
    looped = Loop(trips, c, picked) <body = b (int64 i, bool go, float[4, 4] h) => (bool on, float[4, 4] moved) {
        on = Identity(go)
        squared = MatMul(h, h)
        moved = Add(squared, offset)
    }>
    y = Loop(none, c, looped) <body = n (int64 j, bool went, float[4, 4] k) => (bool still, float[4, 4] never) {
        still = Identity(went)
        never = MatMul(k, x)
    }>
}"""


@pytest.fixture(scope="module")
def flow(parse):
    """The report on a model with a branch, a loop of three iterations and a loop of none."""
    model = parse(FLOW)
    next(node for node in model.graph.node if node.op_type == "Constant").name = "Constant_77"
    feed = {"x": np.zeros((4, 4), np.float32), "c": np.array(True), "trips": np.array(3), "none": np.array(0)}
    return insight.report(glassine.compile(model), feed, runs=3)


def test_the_nodes_that_did_not_run_are_those_of_skipped_regions(flow):
    boxes = [box for box in data_of(flow)["pictures"][0]["boxes"] if box["op"] != "Input"]
    assert {box["name"] for box in boxes if box["did_not_run"]} == {"TURNED", "SAME", "PASSED", "STILL", "NEVER"}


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
            launched = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        except api.Error as error:
            pytest.skip(f"Chromium does not start here: {error}")
        yield launched
        launched.close()


@pytest.fixture(scope="module")
def tab(browser):
    """The one tab that all tests use, since a new one costs a process."""
    context = browser.new_context(offline=True, viewport={"width": 1300, "height": 800})
    context.set_default_timeout(180_000)  # a loaded machine is no failure
    return context.new_page()


@pytest.fixture
def show(tab, tmp_path):
    """Open HTML from a file. The test fails if the page has an error or asks for anything else."""
    file, complaints = tmp_path / "page.html", []
    listeners = {
        "pageerror": lambda error: complaints.append(error),
        "request": lambda request: request.url == file.as_uri() or complaints.append(request.url),
    }

    def load(html):
        file.write_text(html, encoding="utf-8")
        tab.emulate_media(color_scheme="light")
        tab.goto(file.as_uri())
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield load
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not complaints


@pytest.fixture(params=["file", "notebook"])
def view(request, show):
    """The frame that shows `wide`: a whole page, or a notebook's cell."""
    if request.param == "file":
        return show(page("wide", [draw(wide(), "Graph")[0]])).main_frame
    frame = show(f'<p style="height:90px">In [1]:</p>{wide()._repr_html_()}').main_frame.child_frames[0]
    frame.wait_for_selector("main g[transform]")
    assert frame.get_by_label("Zoom out").inner_text() == "\N{MINUS SIGN}"  # the host page names no encoding
    return frame


def item(frame, label):
    return frame.locator("main .item", has=frame.locator("title", has_text=re.compile(f"^{re.escape(label)}$"))).first


def place(locator):
    """Return the left, top, right and bottom in the window."""
    box = locator.bounding_box()
    return box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]


def middle(locator):
    left, top, right, bottom = place(locator)
    return (left + right) / 2, (top + bottom) / 2


def is_inside(inner, outer):
    (left, top, right, bottom), bounds = place(inner), place(outer)
    return bounds[0] <= left and bounds[1] <= top and right <= bounds[2] and bottom <= bounds[3]


def press(frame, label):
    frame.page.mouse.click(*middle(frame.get_by_role("button", name=label, exact=True).first))


def drag(tab, start, dx, dy):
    tab.mouse.move(*start)
    tab.mouse.down()
    tab.mouse.move(start[0] + dx, start[1] + dy, steps=2)
    tab.mouse.up()


def move_to(frame, locator, x, y):
    """Drag the graph until the middle of `locator` is at a point of the window."""
    now = middle(locator)
    drag(frame.page, middle(frame.locator("main svg").first), x - now[0], y - now[1])


def cameras(frame):
    return frame.locator("main svg > g").evaluate_all("all => all.map(world => world.getAttribute('transform'))")


def travel(frame, direction):
    """Go Back or Forward, and wait until the page has followed."""
    script = "by => new Promise(done => { addEventListener('popstate', () => done()); history.go(by); })"
    frame.evaluate(script, direction)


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


def test_a_double_click_opens_and_closes_a_scope_at_the_edge_and_a_wide_one(tab, view):
    left, top, right, _ = place(view.locator("main svg"))
    tail, scope = item(view, "tail"), item(view, "wide")
    move_to(view, tail, left + 20, top + 20)
    for expected in ("true", "false"):
        tab.mouse.dblclick(left + 20, top + 20)
        assert tail.get_attribute("aria-expanded") == expected

    drag(tab, (right - 50, top + 50), 0, top + 200 - place(scope)[1])
    assert place(scope)[0] < left - 200  # and yet its name can be read
    assert is_inside(scope.locator("text"), view.locator("main svg"))
    for expected in ("false", "true"):
        tab.mouse.dblclick(left + 30, top + 210)
        assert scope.get_attribute("aria-expanded") == expected


def test_a_click_on_the_background_of_a_wide_scope_leaves_the_view_alone(tab, view):
    left, top, _, _ = place(view.locator("main svg"))
    scope = item(view, "wide")
    drag(tab, (left + 300, top + 300), left + 10 - place(scope)[0], 0)
    before = cameras(view)
    tab.mouse.click(left + 40, place(scope)[3] - 10)
    assert (view.inner_text("aside h2"), cameras(view)) == ("wide", before)


def test_buttons_fit_zoom_and_close_and_the_path_leads_out(tab, view):
    pane, scope = view.locator("main svg"), item(view, "wide")
    assert not is_inside(scope, pane)
    press(view, "Fit")
    assert is_inside(scope, pane)
    width = scope.bounding_box()["width"]
    press(view, "Zoom in")
    assert scope.bounding_box()["width"] == pytest.approx(1.25 * width, rel=0.01)
    press(view, "Zoom out")
    assert scope.bounding_box()["width"] == pytest.approx(width, rel=0.01)

    find(tab, "arm.3/Neg_2")
    assert view.locator("nav button").all_inner_texts() == ["Top", "wide", "a_rather_long_arm.3"]
    press(view, "wide")
    assert view.inner_text("aside h2") == "wide"
    press(view, "Close all")
    assert view.locator("main .item > title").all_text_contents() == ["x", "wide", "tail"]
    assert view.locator("#legend li:visible").count() == 4  # nothing about time, since nothing was timed


def test_back_and_forward_retrace_selections_searches_and_views(tab, view):
    def seen():
        return view.inner_text("aside"), cameras(view), view.locator("main .item").count()

    tab.mouse.click(*middle(item(view, "tail")))
    stops = [seen()]
    tab.keyboard.press("/")
    tab.keyboard.insert_text("arm.11/")
    stops.append(seen())
    tab.keyboard.press("Enter")
    stops.append(seen())
    press(view, "Close all")
    for stop in reversed(stops):
        travel(view, -1)
        assert seen() == stop
    travel(view, 1)
    assert seen() == stops[1]


def test_long_lists_go_on_and_arrow_keys_walk_through_them(show):
    tab = show(page("wide", [draw(wide(), "Graph")[0]]))
    rows = tab.locator("aside button:not(.more)")
    tab.fill("#search", "neg")
    assert rows.count() == 40
    tab.click("aside .more")
    assert (rows.count(), tab.locator("aside .more").count()) == (65, 0)

    tab.fill("#search", "Neg")
    for key in ["ArrowDown", "ArrowUp", *["ArrowDown"] * 43, "ArrowUp", "Enter"]:
        tab.keyboard.press(key)
    assert tab.inner_text("aside h2") == "/wide/a_rather_long_arm.8/Neg_1"


def test_a_node_in_a_branch_that_was_not_taken_says_that_it_did_not_run(show, flow):
    tab = show(flow)
    for name, has_run in {"TURNED": False, "NEVER": False, "TAKEN": True, "SQUARED": True}.items():
        find(tab, name)
        tab.keyboard.press("Escape")
        tab.mouse.click(*middle(item(tab, name)))
        assert tab.inner_text("aside h2") == name
        details = tab.inner_text("aside")
        assert ("It runs in step" in details, "It did not run" in details) == (has_run, not has_run)


def test_a_bar_and_its_details_give_the_same_times_under_the_same_labels(show, flow):
    def fix_times(data):
        boxes = data["pictures"][1]["boxes"]
        for box in boxes:
            box["seconds"] = {"LOOPED": 1e-3, "SQUARED": 3e-3}.get(box["name"], 0)
        loop, inner = ([box["name"] for box in boxes].index(name) for name in ("LOOPED", "SQUARED"))
        spans = [(loop, 0, 0, 5e-3), *((inner, 0, at * 1.5e-3, at * 1.5e-3 + 1.2e-3) for at in range(3))]
        data["run"] |= {"seconds": 5e-3, "spans": spans}

    tab = show(edited(flow, fix_times))
    left, top, _, _ = place(tab.locator("#timeline"))
    loop = "Median of 3 runs, without the steps inside: 1 ms, 25.0%", "one run, with the steps inside: 5 ms"
    inner = "Median of 3 runs: 3 ms, 75.0%", "Its 3 bars together, in the timeline's one run: 3.6 ms"
    for below, (median, bars), one_bar in ((7, loop, loop[1]), (60, inner, "This bar, in the timeline's one run: 1.2")):
        tab.mouse.click(left + 50, top + below)
        details, hint = tab.inner_text("aside"), tab.locator(".span.chosen").first.text_content()
        assert (median in details, bars in details, median in hint, one_bar in hint) == (True,) * 4


def test_search_finds_weights_and_constants_and_offers_near_names(show, flow):
    tab = show(flow)
    for text, reader in {"embedding_scale": "SCALED", "Constant_77": "MOVED", "offset": "MOVED"}.items():
        tab.fill("#search", text)
        tab.mouse.click(*middle(tab.locator("aside button").first))
        assert tab.inner_text("aside h2") == reader
    tab.fill("#search", "spare_weight")
    assert "spare_weight is read by no node" in tab.inner_text("aside")
    for text, meant in {"embeding_scael": "embedding_scale", "sqaured": "SQUARED", "sofmax": "TURNED"}.items():
        tab.fill("#search", text)
        assert tab.locator("aside h3").all_text_contents() == ["Did you mean"]
        assert tab.locator("aside button").first.inner_text().splitlines()[0] == meant
    tab.fill("#search", "zzzzzz")
    assert tab.inner_text("aside") == "Nothing has that name."


def test_the_hottest_scope_is_in_sight_at_first_under_its_own_name(show, report):
    def bury(data):
        for picture in data["pictures"]:
            boxes = picture["boxes"]
            for box in boxes:
                box["seconds"] = 1.0 if box["name"] == "/net/layer.13/MatMul" else 1e-6
            loose = boxes[0] | {"op": "Cast", "scope": [], "links": []}
            chain = [*range(len(boxes), len(boxes) + 200), 0]
            picture["edges"] += [(tail, head, False) for tail, head in itertools.pairwise(chain)]
            boxes += [loose | {"name": f"loose_{at}"} for at in range(200)]

    tab = show(edited(report, bury))
    for pane, hottest in zip(tab.locator("main section").all(), ("layer.13", "/net/layer.13/MatMul")):
        assert is_inside(pane.get_by_role("treeitem", name=hottest, exact=True), pane.locator("svg"))
        assert pane.locator("nav button").all_inner_texts() == ["Top", "net"]
        assert {label.split(",")[0] for label in pane.locator(".item.group > title").all_text_contents()} == {"Cast"}


def test_each_of_the_dots_in_a_heap_can_be_chosen(show, report):
    def heap(data):
        data["run"]["points"] = [(number, 10, 5) for number, _, _ in data["run"]["points"][:4]]

    tab = show(edited(report, heap))
    point, chosen = middle(tab.locator(".dot").first), []
    for _ in range(4):
        tab.mouse.click(*point)
        chosen.append(tab.inner_text("aside h2"))
    assert len(set(chosen)) == 4
    tab.mouse.click(*middle(tab.locator("aside button").nth(1)))
    assert tab.inner_text("aside h2") == chosen[1]


def test_a_zoomed_timeline_pans(show, report):
    def space_evenly(data):
        spans = [(span[0], 0, at, at + 1) for at, span in enumerate(data["run"]["spans"])]
        data["run"] |= {"seconds": len(spans), "spans": spans}

    def start():
        return float(tab.locator("#timeline text").first.text_content().split()[0])

    tab = show(edited(report, space_evenly))
    point = middle(tab.locator("#timeline"))
    for _ in range(3):
        tab.click("#timeline-bar [aria-label='Zoom in']")
    zoomed, bar = start(), tab.locator(".span", has_text="layer.6/")
    before = place(bar)[0]
    drag(tab, point, -100, 0)
    assert place(bar)[0] == pytest.approx(before - 100, abs=1)
    assert tab.locator(".span.chosen").count() == 0
    tab.keyboard.press("ArrowLeft")
    assert start() < zoomed
    find(tab, "layer.12/MatMul")
    assert is_inside(tab.locator(".span.chosen"), tab.locator("#timeline"))
