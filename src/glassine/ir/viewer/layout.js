// Where everything goes. dagre lays out each open scope by itself, and an open scope is one large box to the scope
// around it. So no layout has more than a few dozen boxes, and opening a scope redoes only those that contain it.

const MARGIN = 12;
const HEADING = 16;

class Layout {
  constructor(tree, edges, sizeOf) {
    Object.assign(this, { tree, sizeOf, edges: new Map(), done: new Map() });
    // An edge belongs to the innermost scope that holds both of its ends, and joins two of that scope's children.
    const paths = tree.leaves.map((leaf) => [...tree.around(leaf), leaf]);
    for (const [from, to, isControl] of edges) {
      const depth = paths[from].findIndex((item, at) => item !== paths[to][at]);
      if (depth < 0) continue;
      const [tail, head] = [paths[from][depth], paths[to][depth]];
      if (!this.edges.has(tail.parent)) this.edges.set(tail.parent, []);
      this.edges.get(tail.parent).push([tail, head, isControl ? "control" : "data"]);
    }
  }

  // Return the size of the whole, the rectangle of each item on view, and the course of each edge.
  compute() {
    const [places, courses] = [new Map(), []];
    const place = (scope, left, top) => {
      const { graph } = this.done.get(scope);
      for (const edge of graph.edges()) {
        courses.push([edge.name, graph.edge(edge).points.map(({ x, y }) => ({ x: left + x, y: top + y }))]);
      }
      scope.children.forEach((item, index) => {
        const { x, y, width, height } = graph.node(`${index}`);
        places.set(item, { x: left + x - width / 2, y: top + y - height / 2, width, height });
        if (this.tree.opened.has(item)) place(item, places.get(item).x, places.get(item).y + HEADING);
      });
    };
    const size = this.arrange(this.tree.root);
    place(this.tree.root, 0, 0);
    return { size, places, courses };
  }

  arrange(scope) {
    const sizes = scope.children.map((item) => (this.tree.opened.has(item) ? this.arrange(item) : this.sizeOf(item)));
    const key = JSON.stringify(sizes);
    if (this.done.get(scope)?.key !== key) {
      const graph = new dagre.graphlib.Graph({ multigraph: true });
      graph.setGraph({ nodesep: 14, edgesep: 8, ranksep: 22, marginx: MARGIN, marginy: MARGIN });
      const ids = new Map(scope.children.map((item, index) => [item, `${index}`]));
      sizes.forEach((size, index) => graph.setNode(`${index}`, { ...size }));
      for (const [tail, head, kind] of this.edges.get(scope) ?? []) graph.setEdge(ids.get(tail), ids.get(head), {}, kind);
      if (sizes.length) dagre.layout(graph);
      this.done.set(scope, { key, graph });
    }
    const { width = 1, height = 1 } = this.done.get(scope).graph.graph();
    return { width, height: height + HEADING };
  }
}
