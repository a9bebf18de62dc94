// One graph on the page: its layout, its camera, and the pointer and keys that work it.

const SMALLEST_SCALE = 0.03;
const READABLE_SCALE = 0.8;
const GRIP = 14; // how far below its top a scope is held while it opens or closes: the middle of its heading

class Pane {
  // `page` is told of each `choose(pane, item, options)`, and runs through `visit(action)` what Back should undo.
  constructor(picture, number, page) {
    Object.assign(this, { picture, number, page, tree: new Tree(picture.boxes), chosen: null, linked: [] });
    this.camera = { x: 0, y: 0, scale: 1 };
    this.world = shape("g");
    const tip = shape("path", { d: "M1 1L7 4L1 7", class: "arrow" });
    const marker = { id: `arrow${number}`, markerWidth: 8, markerHeight: 8, refX: 7, refY: 4, orient: "auto" };
    const roles = { tabindex: 0, role: "tree", "aria-label": picture.title };
    this.svg = shape("svg", roles, shape("marker", marker, tip), this.world);
    this.path = tag("nav", { "aria-label": "The current scope" });
    const tools = zoomButtons((factor) => this.zoom(factor), () => this.fit());
    const closeAll = button({ title: "Close every scope", onclick: () => page.visit(() => this.closeAll()) }, "Close all");
    const bar = tag("div", { class: "bar" }, tag("h2", {}, picture.title), ...tools, closeAll);
    byId("panes").append(tag("section", {}, bar, this.path, this.svg));
    this.layout = new Layout(this.tree, picture.edges, (item) => this.sizeOf(item));
    this.crossings = shape("g");
    this.listen();
    this.layOut();
  }

  // What is open and where the camera is, as plain data.
  get view() {
    return { opened: [...this.tree.opened].map((scope) => scope.id), camera: { ...this.camera } };
  }

  set view({ opened, camera }) {
    this.tree.opened = new Set(opened.map((id) => this.tree.items[id]).filter((item) => item?.children));
    this.camera = { ...camera };
    this.layOut();
    this.pan(0, 0);
  }

  layOut() {
    const { size, places, courses } = this.layout.compute();
    const items = [...places.keys()];
    const isOpen = (item) => this.tree.opened.has(item);
    const hottest = largest(items.filter((item) => !isOpen(item)).map((item) => item.seconds));
    const elements = new Map(items.map((item) => [item, this.drawItem(item, places.get(item), hottest)]));
    Object.assign(this, { size, places, elements });
    const layer = (open) => items.filter((item) => isOpen(item) === open).map((item) => elements.get(item));
    const edges = courses.map(([kind, points]) => this.drawEdge(kind, points));
    this.world.replaceChildren(...layer(true), ...edges, this.crossings, ...layer(false));
    this.mark();
  }

  sizeOf(item) {
    return { width: Math.ceil(20 + 6.8 * largest(this.captions(item).map((text) => text.length))), height: 38 };
  }

  captions(item) {
    const time = item.seconds ? ` · ${duration(item.seconds)}` : "";
    const size = counted(item.count, this.picture.noun) + (item.didNotRun ? " · did not run" : time);
    if (item.children) return [`▸ ${shortened(item.label, 34)}`, size];
    return [shortened(item.box.op, 26) + time, shortened(item.label.split("/").slice(-2).join("/"), 24)];
  }

  drawItem(item, place, hottest) {
    const { x, y, width } = place;
    const isOpen = this.tree.opened.has(item);
    const [first, second] = this.captions(item);
    const centred = (text, dy, style) =>
      shape("text", { x: x + width / 2, y: y + dy, "text-anchor": "middle", class: style }, text);
    const heading = { x: x + 8, y: y + 16, class: "faint" };
    const texts = isOpen
      ? [shape("text", heading, `▾ ${shortened(item.label, Math.floor(width / 7) - 2)}`)]
      : [centred(first, 16, ""), centred(second, 31, "faint")];
    const kind = isOpen ? "open" : item.children ? "closed" : item.box.is_idle ? "idle" : "";
    return shape(
      "g",
      {
        id: `pane${this.number}-${item.id}`,
        class: ["item", kind, item.members && "group", item.didNotRun && "skipped"].filter(Boolean).join(" "),
        style: heat(item.seconds, hottest),
        role: "treeitem",
        ...(item.children && { "aria-expanded": isOpen }),
        onclick: (event) => this.click(item, event),
        ondblclick: (event) => this.toggle(item, pointerIn(this.svg, event)),
      },
      shape("title", {}, item.label),
      shape("rect", { ...place, rx: item.children ? 10 : 4 }),
      ...texts,
    );
  }

  drawEdge(kind, points) {
    const middle = (a, b) => `${(a.x + b.x) / 2} ${(a.y + b.y) / 2}`;
    const bends = points.slice(1, -1).map((point, at) => `Q${point.x} ${point.y} ${middle(point, points[at + 2])}`);
    const d = `M${points[0].x} ${points[0].y}${bends.join("")}L${points.at(-1).x} ${points.at(-1).y}`;
    return shape("path", { d, class: `edge ${kind}`, "marker-end": `url(#arrow${this.number})` });
  }

  mark() {
    const chosen = this.chosen && this.tree.face(this.chosen);
    const linked = new Set(this.linked.map((leaf) => this.tree.face(leaf)));
    for (const [item, element] of this.elements) {
      element.classList.toggle("chosen", item === chosen);
      element.classList.toggle("linked", linked.has(item));
    }
    this.svg.setAttribute("aria-activedescendant", chosen ? this.elements.get(chosen).id : "");
    this.crossings.replaceChildren(...this.drawCrossings(chosen));
    this.drawPath();
  }

  // The scopes down to the selection if that is in sight, and otherwise down to the middle of the view.
  drawPath() {
    const { tree, svg } = this;
    const [x, y] = [svg.clientWidth / 2, svg.clientHeight / 2];
    const holdsMiddle = ({ left, right, top, bottom }) => left < x && x < right && top < y && y < bottom;
    const marked = (this.chosen ? [this.chosen] : this.linked.slice(0, 1)).map((item) => tree.face(item));
    const item =
      marked.find((each) => this.overlapsView(each)) ??
      [...this.places.keys()].findLast((each) => tree.opened.has(each) && holdsMiddle(this.onScreen(each)));
    const scopes = item ? [...tree.around(item), item].filter((each) => each.children) : [];
    const key = scopes.map((scope) => scope.id).join();
    if (key === this.pathKey) return;
    this.pathKey = key;
    const crumb = (scope) => {
      const onclick = () => (this.page.visit(() => this.choose(scope)), svg.focus());
      return button({ class: scope.members ? "group" : "", onclick }, scope.label);
    };
    const top = button({ onclick: () => this.fit() }, "Top");
    this.path.replaceChildren(top, ...scopes.flatMap((scope) => ["›", crumb(scope)]));
    this.path.scrollLeft = this.path.scrollWidth;
  }

  // An edge into an open scope ends at its border. For the chosen box, show where such edges really go.
  drawCrossings(chosen) {
    const faces = chosen ? this.tree.leaves.map((leaf) => this.tree.face(leaf)) : [];
    const lines = new Map();
    for (const [from, to, isControl] of chosen ? this.picture.edges : []) {
      const [tail, head] = [faces[from], faces[to]];
      if (tail.parent === head.parent || (tail !== chosen && head !== chosen)) continue;
      const [a, b] = [this.places.get(tail), this.places.get(head)];
      const [start, end] = [{ x: a.x + a.width / 2, y: a.y + a.height }, { x: b.x + b.width / 2, y: b.y }];
      const points = [start, { ...start, y: start.y + 24 }, { ...end, y: end.y - 24 }, end];
      lines.set(JSON.stringify([points, isControl]), [`crossing ${isControl ? "control" : "data"}`, points]);
    }
    return [...lines.values()].map(([kind, points]) => this.drawEdge(kind, points));
  }

  // Open the scopes around `item`, and bring it into view.
  reveal(item) {
    const changed = this.tree.open(this.tree.around(item));
    if (changed) this.layOut();
    if (changed || !this.isInSight(item)) this.centre(item);
  }

  centre(item) {
    const { left, right, top } = this.onScreen(item);
    const y = this.tree.opened.has(item) ? 20 : this.svg.clientHeight / 2 - GRIP;
    this.pan((this.svg.clientWidth - left - right) / 2, y - top);
  }

  choose(item, options) {
    this.reveal(item);
    this.page.choose(this, item, options);
  }

  // A click never moves its own pane, or the second one of a double-click would land on something else.
  click(item, event) {
    if (item === this.chosen && event.detail > 1) return;
    const below = pointerIn(this.svg, event).y - this.onScreen(item).top;
    const isBackground = this.tree.opened.has(item) && below > 2 * GRIP * this.camera.scale;
    this.page.visit(() => this.page.choose(this, item, { follow: !isBackground }));
  }

  // Open or close a scope. Its heading ends up under the `pointer`, or without one stays where it is.
  toggle(scope, pointer) {
    if (!scope?.children) return;
    const before = this.onScreen(scope);
    const { x, y } = pointer ?? { x: (before.left + before.right) / 2, y: before.top + GRIP * this.camera.scale };
    const along = clamp((x - before.left) / (before.right - before.left), 0.1, 0.9);
    if (!this.tree.opened.delete(scope)) this.tree.open([...this.tree.around(scope), scope]);
    this.layOut();
    const { left, right, top } = this.onScreen(scope);
    this.pan(x - left - along * (right - left), y - top - GRIP * this.camera.scale);
    if (!pointer) this.choose(scope);
  }

  closeAll() {
    this.tree.opened.clear();
    this.layOut();
    this.fit();
  }

  onScreen(item) {
    const [{ x, y, width, height }, { camera }] = [this.places.get(item), this];
    const [left, top] = [camera.x + x * camera.scale, camera.y + y * camera.scale];
    return { left, top, right: left + width * camera.scale, bottom: top + height * camera.scale };
  }

  overlapsView(item) {
    const { left, right, top, bottom } = this.onScreen(item);
    return right > 0 && left < this.svg.clientWidth && bottom > 0 && top < this.svg.clientHeight;
  }

  // All of a box can be seen, or the heading of an open scope.
  isInSight(item) {
    const [{ left, right, top, bottom }, { clientWidth, clientHeight }] = [this.onScreen(item), this.svg];
    if (this.tree.opened.has(item)) return top >= 0 && top < clientHeight - 40 && right > 80 && left < clientWidth - 80;
    return left >= 0 && top >= 0 && right <= clientWidth && bottom <= clientHeight;
  }

  pan(dx, dy) {
    const { camera } = this;
    Object.assign(camera, { x: camera.x + dx, y: camera.y + dy });
    this.world.setAttribute("transform", `translate(${camera.x} ${camera.y}) scale(${camera.scale})`);
    this.drawPath();
    for (const [item, { x, width }] of this.places) {
      if (!this.tree.opened.has(item)) continue;
      const heading = this.elements.get(item).lastChild; // it slides along, to be readable in a wide scope
      const room = Math.max(width - 16 - 7 * heading.textContent.length, 0);
      heading.setAttribute("x", 8 + clamp(-camera.x / camera.scale, x, x + room));
    }
  }

  zoom(factor, { x, y } = { x: this.svg.clientWidth / 2, y: this.svg.clientHeight / 2 }) {
    const { camera } = this;
    factor = clamp(camera.scale * factor, Math.min(SMALLEST_SCALE, camera.scale), 3) / camera.scale;
    camera.scale *= factor;
    this.pan((x - camera.x) * (1 - factor), (y - camera.y) * (1 - factor));
  }

  fit(smallest = 1e-3) {
    const { width, height } = this.svg.getBoundingClientRect();
    const scale = clamp(Math.min(width / this.size.width, height / this.size.height), smallest, 1);
    this.camera = { x: (width - this.size.width * scale) / 2, y: 0, scale };
    this.pan(0, 0);
  }

  // The first view: as much as can be read, around the place where the most time goes.
  start() {
    this.fit(READABLE_SCALE);
    if (!this.tree.root.seconds) return;
    let hottest = Tree.hottest(this.tree.root.children);
    while (this.tree.opened.has(hottest)) hottest = Tree.hottest(hottest.children);
    if (this.isInSight(hottest)) return;
    this.centre(hottest);
    const [{ camera, size }, { clientWidth, clientHeight }] = [this, this.svg];
    const [spareX, spareY] = [clientWidth - size.width * camera.scale, clientHeight - size.height * camera.scale];
    camera.x = spareX > 0 ? spareX / 2 : clamp(camera.x, spareX, 0);
    camera.y = spareY > 0 ? 0 : clamp(camera.y, spareY, 0);
    this.pan(0, 0);
  }

  step(direction) {
    const place = (item) => this.places.get(item);
    const items = [...this.places.keys()].sort((a, b) => place(a).y - place(b).y || place(a).x - place(b).x);
    const at = this.chosen ? items.indexOf(this.tree.face(this.chosen)) + direction : 0;
    if (items[at]) this.choose(items[at]);
  }

  listen() {
    const { svg, tree } = this;
    const withChosen = (action) => () => this.chosen && action(tree.face(this.chosen));
    onKeys(svg, {
      ArrowDown: () => this.step(1),
      ArrowUp: () => this.step(-1),
      ArrowRight: withChosen((item) => tree.opened.has(item) || this.toggle(item)),
      ArrowLeft: withChosen((item) => this.toggle(tree.opened.has(item) ? item : tree.around(item).at(-1))),
      Enter: withChosen((item) => this.toggle(item)),
      "+": () => this.zoom(1.25),
      "=": () => this.zoom(1.25),
      "-": () => this.zoom(0.8),
      0: () => this.fit(),
    });
    svg.addEventListener("wheel", (event) => {
      event.preventDefault();
      if (event.ctrlKey || event.metaKey) this.zoom(Math.exp(-event.deltaY / 300), pointerIn(svg, event));
      else this.pan(-event.deltaX, -event.deltaY);
    });
    onDrag(svg, (dx, dy) => this.pan(dx, dy));
  }
}
