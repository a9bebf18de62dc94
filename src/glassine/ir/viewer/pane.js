// One graph on the page: its layout, its camera, and the pointer and keys that work it.

class Pane {
  constructor(picture, number, onChoose) {
    Object.assign(this, { picture, number, onChoose, tree: new Tree(picture.boxes), chosen: null, linked: [] });
    this.camera = { x: 0, y: 0, scale: 1 };
    this.world = shape("g");
    const tip = shape("path", { d: "M1 1L7 4L1 7", class: "arrow" });
    const marker = { id: `arrow${number}`, markerWidth: 8, markerHeight: 8, refX: 7, refY: 4, orient: "auto" };
    const roles = { tabindex: 0, role: "tree", "aria-label": picture.title };
    this.svg = shape("svg", roles, shape("marker", marker, tip), this.world);
    const count = tag("small", {}, `${picture.boxes.length.toLocaleString("en")} boxes`);
    byId("panes").append(tag("section", {}, tag("h2", {}, picture.title, " ", count), this.svg));
    this.layout = new Layout(this.tree, picture.edges, (item) => this.sizeOf(item));
    this.crossings = shape("g");
    this.listen();
    this.layOut();
  }

  layOut() {
    const { size, places, courses } = this.layout.compute();
    const items = [...places.keys()];
    const isOpen = (item) => this.tree.opened.has(item);
    const hottest = largest(items.filter((item) => !isOpen(item)).map((item) => item.seconds));
    const elements = new Map(items.map((item, at) => [item, this.drawItem(item, at, places.get(item), hottest)]));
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
    if (item.children) return [`▸ ${shortened(item.label, 30)}`, `${item.count} boxes${time}`];
    return [shortened(item.box.op, 26) + time, shortened(item.label.split("/").slice(-2).join("/"), 24)];
  }

  drawItem(item, id, place, hottest) {
    const { x, y, width } = place;
    const isOpen = this.tree.opened.has(item);
    const [first, second] = this.captions(item);
    const centred = (text, dy, style) =>
      shape("text", { x: x + width / 2, y: y + dy, "text-anchor": "middle", class: style }, text);
    const heading = { x: x + 8, y: y + 16, class: "faint" };
    const texts = isOpen
      ? [shape("text", heading, `▾ ${shortened(item.label, Math.floor(width / 7) - 2)}`)]
      : [centred(first, 16, ""), centred(second, 31, "faint")];
    return shape(
      "g",
      {
        id: `pane${this.number}-${id}`,
        class: `item ${isOpen ? "open" : item.children ? "closed" : item.box.is_idle ? "idle" : ""}`,
        style: heat(item.seconds, hottest),
        role: "treeitem",
        ...(item.children && { "aria-expanded": isOpen }),
        onclick: () => this.dragged || this.choose(item),
        ondblclick: () => this.toggle(item),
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
    const { width, height } = this.svg.getBoundingClientRect();
    const { x, y } = this.onScreen(item);
    if (changed || x < 60 || x > width - 60 || y < 30 || y > height - 30) this.pan(width / 2 - x, height / 2 - y);
  }

  choose(item) {
    this.reveal(item);
    this.onChoose(this, item);
  }

  // Open or close a scope, which stays where it is on the screen.
  toggle(scope) {
    if (!scope.children) return;
    const before = this.onScreen(scope);
    if (!this.tree.opened.delete(scope)) this.tree.open([...this.tree.around(scope), scope]);
    this.layOut();
    const after = this.onScreen(scope);
    this.pan(before.x - after.x, before.y - after.y);
    this.choose(scope);
  }

  onScreen(item) {
    const [{ x, y, width }, { camera }] = [this.places.get(item), this];
    return { x: camera.x + (x + width / 2) * camera.scale, y: camera.y + (y + 19) * camera.scale };
  }

  pan(dx, dy) {
    const { camera } = this;
    Object.assign(camera, { x: camera.x + dx, y: camera.y + dy });
    this.world.setAttribute("transform", `translate(${camera.x} ${camera.y}) scale(${camera.scale})`);
  }

  zoom(factor, x = this.svg.clientWidth / 2, y = this.svg.clientHeight / 2) {
    const { camera } = this;
    factor = clamp(camera.scale * factor, 0.03, 3) / camera.scale;
    camera.scale *= factor;
    this.pan((x - camera.x) * (1 - factor), (y - camera.y) * (1 - factor));
  }

  fit(smallest = 0.03) {
    const { width, height } = this.svg.getBoundingClientRect();
    const scale = clamp(Math.min(width / this.size.width, height / this.size.height), smallest, 1);
    this.camera = { x: (width - this.size.width * scale) / 2, y: 0, scale };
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
    const current = () => this.chosen && tree.face(this.chosen);
    const actions = {
      ArrowDown: () => this.step(1),
      ArrowUp: () => this.step(-1),
      ArrowRight: (item) => item && !tree.opened.has(item) && this.toggle(item),
      ArrowLeft: (item) => item && this.toggle(tree.opened.has(item) ? item : (tree.around(item).at(-1) ?? {})),
      Enter: (item) => item && this.toggle(item),
      "+": () => this.zoom(1.25),
      "=": () => this.zoom(1.25),
      "-": () => this.zoom(0.8),
      0: () => this.fit(),
    };
    svg.addEventListener("keydown", (event) => {
      if (!Object.hasOwn(actions, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      actions[event.key](current());
    });
    svg.addEventListener("wheel", (event) => {
      event.preventDefault();
      if (event.ctrlKey || event.metaKey) this.zoom(Math.exp(-event.deltaY / 300), event.offsetX, event.offsetY);
      else this.pan(-event.deltaX, -event.deltaY);
    });
    let last = null;
    svg.addEventListener("pointerdown", (event) => ([last, this.dragged] = [event, false]));
    addEventListener("pointerup", () => (last = null));
    addEventListener("pointermove", (event) => {
      if (!last || (!this.dragged && Math.hypot(event.x - last.x, event.y - last.y) < 4)) return;
      this.pan(event.x - last.x, event.y - last.y);
      [last, this.dragged] = [event, true];
    });
  }
}
