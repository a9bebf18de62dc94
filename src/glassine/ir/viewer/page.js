// What ties the page together: the selection that all its parts share, the details pane and the browser's history.

const HELP = [
  "Click a box for its details; double-click a scope to open or close it.",
  "Drag or scroll to move; Ctrl and scroll, + and - zoom; 0 fits.",
  "Tab enters a graph. ↑ and ↓ move, → opens, ← closes.",
  "/ searches, and ↑ and ↓ walk through what it finds.",
  "The browser's Back retraces your steps; Escape comes back here.",
];

const data = JSON.parse(byId("data").textContent);
const panes = data.pictures.map((picture, number) => new Pane(picture, number, { choose, visit }));
const last = panes.at(-1);
const index = new Index(panes);
const charts =
  data.run &&
  new Charts(data.run, last.picture.boxes, (number, heap) => visit(() => last.choose(last.tree.leaves[number], { heap })));

// What the details pane shows: the results of a `query`, or a `pane`'s `item` and the `heap` of dots that it was picked
// from, or else the overview.
let subject = {};

// Select `item`. With `follow`, the other pane and the timeline move to its counterparts.
function choose(pane, item, { follow = true, heap = [] } = {}) {
  const other = panes.find((each) => each !== pane);
  const leaves = item ? pane.tree.leavesOf(item) : [];
  const linked = [...new Set(leaves.flatMap((leaf) => leaf.box.links))].map((number) => other.tree.leaves[number]);
  Object.assign(pane, { chosen: item, linked: [] });
  if (other) Object.assign(other, { chosen: null, linked });
  if (follow && linked.length) {
    const faces = linked.map((leaf) => other.tree.face(leaf));
    if (!item.children) other.reveal(linked[0]);
    else if (!faces.some((face) => other.isInSight(face))) other.reveal(faces[0]);
  }
  for (const each of panes) each.mark();
  charts?.mark(new Set((pane === last ? leaves : linked).map((leaf) => leaf.number)));
  if (follow) charts?.follow();
  if (!item) return showOverview();

  const about = item.children ? counted(item.count, pane.picture.noun) : item.box.op;
  const scope = item.box?.scope.join("/");
  const heaped = heap.length > 1 ? heap.map((number) => last.tree.leaves[number]) : [];
  show(
    { pane: pane.number, item: item.id, heap },
    tag("h2", {}, item.label),
    tag("p", {}, about + (scope && !item.label.includes(scope) ? ` in ${scope}` : "")),
    ...(item.didNotRun ? [tag("p", {}, tag("strong", {}, "It did not run on these inputs."))] : []),
    ...paragraphs("Time", timesOf(pane, item, linked)),
    ...listing(`${heaped.length} dots here; click again for the next`, heaped, (leaf) => row(last, leaf, { heap }), 6),
    ...Object.entries(item.box?.facts ?? {}).flatMap(([heading, lines]) => paragraphs(heading, lines)),
    ...(item.children
      ? listing("Inside", slowestFirst(leaves), (leaf) => row(pane, leaf))
      : listing(other?.picture.title, linked, (leaf) => row(other, leaf))),
  );
}

function timesOf(pane, item, linked) {
  if (!item.seconds) return [];
  if (item.children) return [charts.explain(item)];
  if (pane === last) return charts.timesOf(item.number);
  return [charts.explain(item, linked.some((leaf) => data.run.enclosing.includes(leaf.number)))];
}

function show(shown, ...elements) {
  subject = shown;
  byId("details").replaceChildren(...elements);
  byId("details").scrollTop = 0;
}

function slowestFirst(leaves) {
  return [...leaves].sort((a, b) => b.seconds - a.seconds);
}

// A row of a list, which selects `leaf`.
function row(pane, leaf, { name = leaf.label, about, heap } = {}) {
  const onclick = () => (visit(() => pane.choose(leaf, { heap })), pane.svg.focus());
  about ??= leaf.box.op + (leaf.seconds ? ` · ${charts.timeOf(leaf)}` : leaf.didNotRun ? " · did not run" : "");
  return button({ onclick }, name, tag("small", {}, about));
}

function showOverview() {
  const slowest = slowestFirst(last.tree.leaves.filter((leaf) => leaf.seconds));
  show(
    {},
    ...listing("Slowest steps", slowest, (leaf) => row(last, leaf), 6),
    ...Object.entries(data.facts ?? {}).flatMap(([heading, lines]) => paragraphs(heading, lines, 12)),
    ...paragraphs("Getting around", HELP),
  );
}

function search() {
  const query = byId("search").value;
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return showOverview();
  const result = ({ pane, leaf, name, isConstant }) => {
    if (!leaf) return tag("p", {}, name, " ", tag("small", {}, "is read by no node"));
    return row(pane, leaf, { name, about: isConstant ? `read by ${leaf.label}` : undefined });
  };
  const found = index.find(words);
  const sections = [...new Set(found.map((entry) => entry.heading))].flatMap((heading) =>
    listing(heading, found.filter((entry) => entry.heading === heading), result),
  );
  if (found.length) return show({ query }, ...sections);
  show({ query }, tag("p", {}, "Nothing has that name."), ...listing("Did you mean", index.near(words), result, 10));
}

// All that Back restores.
function snapshot() {
  return { subject, views: panes.map((pane) => pane.view), range: charts && [charts.from, charts.to - charts.from] };
}

// Do something that Back undoes. If it changes nothing, it leaves no entry in the history.
function visit(action) {
  const before = snapshot();
  action();
  if (JSON.stringify(before) === JSON.stringify(snapshot())) return;
  history.replaceState(before, "");
  history.pushState(snapshot(), "");
}

function restore({ subject: { query, pane, item, heap }, views, range }) {
  panes.forEach((each, at) => (each.view = views[at]));
  charts?.show(...range);
  const owner = panes[pane] ?? last;
  // The file may have been written again since the entry was made.
  choose(owner, owner.tree.items[item], { follow: false, heap: heap?.filter((number) => last.tree.leaves[number]) });
  byId("search").value = query ?? "";
  if (query) search();
}

byId("title").textContent = data.title;
byId("summary").textContent = data.summary ?? "";
for (const key of document.querySelectorAll("#legend .timed")) key.hidden = !charts;
const startSearch = () => (subject.query ? search() : visit(search));
byId("search").addEventListener("input", startSearch);
onKeys(byId("search"), {
  Enter: () => (startSearch(), byId("details").querySelector("button")?.click()),
  ArrowDown: () => (startSearch(), walkRows(1)),
});
onKeys(byId("details"), { ArrowDown: () => walkRows(1), ArrowUp: () => walkRows(-1) });
byId("theme").addEventListener("click", () => {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape") visit(() => choose(last, null));
  if (event.key === "/" && event.target !== byId("search")) {
    event.preventDefault();
    byId("search").focus();
    byId("search").select();
  }
});

// Moving and opening amend the current entry, so that Forward returns to them. Browsers limit how often that may be.
let amending;
for (const kind of ["pointerup", "wheel", "keyup"]) {
  addEventListener(kind, () => {
    clearTimeout(amending);
    amending = setTimeout(() => history.replaceState(snapshot(), ""), 200);
  });
}
addEventListener("popstate", ({ state }) => state && restore(state));

// A notebook may load its frame before it gives it any room.
const starter = new ResizeObserver(start);
function start() {
  if (!last.svg.clientWidth) return starter.observe(byId("panes"));
  starter.disconnect();
  for (const pane of panes) pane.start();
}
showOverview();
start();
