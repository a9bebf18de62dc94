// What ties the page together: the choice that all its parts share, the details pane and the search.

const MOST_LISTED = 40;
const HELP = [
  "Click a box for its details; double-click a scope to open or close it.",
  "Drag or scroll to move; Ctrl and scroll, + and - zoom; 0 fits.",
  "Tab enters a graph. ↑ and ↓ move, → opens, ← closes.",
  "/ searches; Escape comes back here.",
];

const data = JSON.parse(byId("data").textContent);
const panes = data.pictures.map((picture, number) => new Pane(picture, number, choose));
const last = panes.at(-1);
const charts = data.run && new Charts(data.run, last.picture.boxes, (number) => last.choose(last.tree.leaves[number]));

function choose(pane, item) {
  const other = panes.find((each) => each !== pane);
  const leaves = item ? pane.tree.leavesOf(item) : [];
  const linked = [...new Set(leaves.flatMap((leaf) => leaf.box.links))].map((number) => other.tree.leaves[number]);
  Object.assign(pane, { chosen: item, linked: [] });
  if (other) Object.assign(other, { chosen: null, linked });
  if (linked.length) other.reveal(item.children ? other.tree.face(linked[0]) : linked[0]);
  for (const each of panes) each.mark();
  charts?.mark(new Set((pane === last ? leaves : linked).map((leaf) => leaf.number)));
  if (!item) return showOverview();

  const about = item.children ? `${item.count} boxes` : item.box.op;
  show(
    tag("h2", {}, item.label),
    tag("p", {}, about + (item.seconds ? ` · ${timeOf(item)}` : "")),
    ...Object.entries(item.box?.facts ?? {}).flatMap(([heading, lines]) => paragraphs(heading, lines)),
    ...(item.children ? listing("Inside", slowestFirst(leaves).map((leaf) => [pane, leaf])) : []),
    ...(item.children ? [] : listing(other?.picture.title, linked.map((leaf) => [other, leaf]))),
  );
}

function show(...elements) {
  byId("details").replaceChildren(...elements);
  byId("details").scrollTop = 0;
}

function timeOf(item) {
  return `${duration(item.seconds)}, ${((100 * item.seconds) / last.tree.root.seconds).toFixed(1)}%`;
}

function slowestFirst(leaves) {
  return [...leaves].sort((a, b) => b.seconds - a.seconds);
}

function paragraphs(heading, lines) {
  return lines.length ? [tag("h3", {}, heading), ...lines.map((line) => tag("p", {}, line))] : [];
}

function listing(heading, entries) {
  const buttons = entries.slice(0, MOST_LISTED).map(([pane, leaf]) => {
    const onclick = () => (pane.choose(leaf), pane.svg.focus());
    const about = leaf.box.op + (leaf.seconds ? ` · ${timeOf(leaf)}` : "");
    return tag("button", { type: "button", onclick }, leaf.label, tag("small", {}, about));
  });
  const more = entries.length > MOST_LISTED ? [tag("p", {}, `and ${entries.length - MOST_LISTED} more`)] : [];
  return entries.length ? [tag("h3", {}, heading), ...buttons, ...more] : [];
}

function showOverview() {
  const slowest = slowestFirst(last.tree.leaves.filter((leaf) => leaf.seconds)).slice(0, 6);
  show(
    ...listing("Slowest steps", slowest.map((leaf) => [last, leaf])),
    ...Object.entries(data.facts ?? {}).flatMap(([heading, lines]) => paragraphs(heading, lines)),
    ...paragraphs("Getting around", HELP),
  );
}

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return showOverview();
  const found = panes.flatMap((pane) => {
    const matches = pane.tree.leaves.filter((leaf) => {
      leaf.text ??= [leaf.box.op, leaf.label, ...leaf.box.scope, ...(leaf.box.facts.Outputs ?? [])].join(" ").toLowerCase();
      return words.every((word) => leaf.text.includes(word));
    });
    const isExact = (leaf) => leaf.label.toLowerCase() === words.join(" ");
    matches.sort((a, b) => isExact(b) - isExact(a));
    return listing(pane.picture.title, matches.map((leaf) => [pane, leaf]));
  });
  show(...(found.length ? found : [tag("p", {}, "Nothing has that name.")]));
}

byId("title").textContent = data.title;
byId("summary").textContent = data.summary ?? "";
byId("search").addEventListener("input", search);
byId("search").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" && event.key !== "ArrowDown") return;
  event.preventDefault();
  search();
  byId("details").querySelector("button")?.[event.key === "Enter" ? "click" : "focus"]();
});
byId("theme").addEventListener("click", () => {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape") choose(last, null);
  if (event.key === "/" && event.target !== byId("search")) {
    event.preventDefault();
    byId("search").focus();
    byId("search").select();
  }
});
for (const pane of panes) pane.fit(0.8);
showOverview();
