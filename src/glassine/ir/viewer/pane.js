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
    this.listen();
    this.layOut();
  }

  layOut() {
    const { tree } = this;
    const items = tree.shown();
    const ids = new Map(items.map((item, index) => [item, `n${index}`]));
    const graph = new dagre.graphlib.Graph({ compound: true, multigraph: true });
    graph.setGraph({ nodesep: 14, edgesep: 8, ranksep: 34, marginx: 16, marginy: 16 });
    for (const item of items) {
      const width = 20 + 6.8 * largest(this.captions(item).map((caption) => caption.length));
      graph.setNode(ids.get(item), tree.opened.has(item) ? {} : { width, height: 38 });
      if (item.parent !== tree.root) graph.setParent(ids.get(item), ids.get(item.parent));
    }
    const faces = tree.leaves.map((leaf) => ids.get(tree.face(leaf)));
    for (const [from, to, isControl] of this.picture.edges) {
      if (faces[from] !== faces[to]) graph.setEdge(faces[from], faces[to], {}, isControl ? "control" : "data");
    }
    if (items.length) dagre.layout(graph);

    const hottest = largest(items.filter((item) => !tree.opened.has(item)).map((item) => item.seconds));
    this.size = { width: graph.graph().width ?? 1, height: graph.graph().height ?? 1 };
    this.drawn = new Map(items.map((item) => [item, this.drawItem(item, ids.get(item), graph, hottest)]));
    const edges = graph.edges().map((edge) => this.drawEdge(edge.name, graph.edge(edge).points));
    const layer = (open) => items.filter((x) => tree.opened.has(x) === open).map((x) => this.drawn.get(x).element);
    this.world.replaceChildren(...layer(true), ...edges, ...layer(false));
    this.mark();
  }

  captions(item) {
    const time = item.seconds ? ` · ${duration(item.seconds)}` : "";
    if (item.children) return [`▸ ${shortened(item.label, 30)}`, `${item.count} boxes${time}`];
    return [shortened(item.box.op, 26) + time, shortened(item.label.split("/").slice(-2).join("/"), 24)];
  }

  drawItem(item, id, graph, hottest) {
    const { x, y, width, height } = graph.node(id);
    const isOpen = this.tree.opened.has(item);
    const [first, second] = this.captions(item);
    const centred = (text, dy, style) => shape("text", { x, y: y + dy, "text-anchor": "middle", class: style }, text);
    const heading = { x: x - width / 2 + 6, y: y - height / 2 + 13, class: "faint" };
    const texts = isOpen
      ? [shape("text", heading, `▾ ${shortened(item.label, Math.floor(width / 7) - 2)}`)]
      : [centred(first, -3, ""), centred(second, 12, "faint")];
    const element = shape(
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
      shape("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: item.children ? 10 : 4 }),
      ...texts,
    );
    return { element, x, y: isOpen ? y - height / 2 : y };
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
    for (const [item, { element }] of this.drawn) {
      element.classList.toggle("chosen", item === chosen);
      element.classList.toggle("linked", linked.has(item));
    }
    this.svg.setAttribute("aria-activedescendant", chosen ? this.drawn.get(chosen).element.id : "");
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
    const { x, y } = this.drawn.get(item);
    return { x: this.camera.x + x * this.camera.scale, y: this.camera.y + y * this.camera.scale };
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
    const place = (item) => this.drawn.get(item);
    const items = [...this.drawn.keys()].sort((a, b) => place(a).y - place(b).y || place(a).x - place(b).x);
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
