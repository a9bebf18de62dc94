// The tree of name scopes. Only what is open gets laid out, which is why a model of any size stays smooth.

const MOST_CHILDREN = 40; // a scope with more is cut into runs of neighbours
const MOST_SHOWN = 250; // beyond this, the scopes that were opened longest ago close again
const FIRST_SHOWN = 12;

class Tree {
  constructor(boxes) {
    this.leaves = boxes.map((box, number) => ({ box, number, label: box.name, seconds: box.seconds, count: 1 }));
    const root = { label: "", children: [], named: new Map() };
    for (const leaf of this.leaves) {
      let scope = root;
      for (const label of leaf.box.scope) {
        if (!scope.named.has(label)) {
          scope.named.set(label, { label, children: [], named: new Map() });
          scope.children.push(scope.named.get(label));
        }
        scope = scope.named.get(label);
      }
      scope.children.push(leaf);
    }
    this.root = Tree.group("", root.children.map(Tree.tidy));
    this.opened = new Set(); // the oldest first
    while (this.shown().length < FIRST_SHOWN) {
      const closed = this.shown().filter((item) => item.children && !this.opened.has(item));
      if (!closed.length) break;
      this.opened.add(closed.reduce((a, b) => ((b.seconds - a.seconds || b.count - a.count) > 0 ? b : a)));
    }
  }

  // A scope that holds one thing is that thing.
  static tidy(item) {
    if (!item.children) return item;
    const children = item.children.map(Tree.tidy);
    if (children.length > 1) return Tree.group(item.label, children);
    if (children[0].children) children[0].label = `${item.label}/${children[0].label}`;
    return children[0];
  }

  static group(label, children) {
    while (children.length > MOST_CHILDREN) {
      const size = Math.ceil(children.length / Math.ceil(children.length / (MOST_CHILDREN * 0.6)));
      const runs = [];
      for (let at = 0; at < children.length; at += size) runs.push(children.slice(at, at + size));
      children = runs.map((run) => Tree.group(`${run[0].label.replace(/ …$/, "").split("/").pop()} …`, run));
    }
    const total = (key) => children.reduce((sum, child) => sum + child[key], 0);
    const scope = { label, children, seconds: total("seconds"), count: total("count") };
    for (const child of children) child.parent = scope;
    return scope;
  }

  // Every item on view, each scope before what is in it.
  shown(scope = this.root) {
    return scope.children.flatMap((item) => (this.opened.has(item) ? [item, ...this.shown(item)] : [item]));
  }

  around(item) {
    return item.parent === this.root ? [] : [...this.around(item.parent), item.parent];
  }

  // The item on view that `item` is, or lies in.
  face(item) {
    return this.around(item).find((scope) => !this.opened.has(scope)) ?? item;
  }

  leavesOf(item) {
    return item.children ? item.children.flatMap((child) => this.leavesOf(child)) : [item];
  }

  // Open `scopes`, and say whether that changed the view.
  open(scopes) {
    const changed = scopes.some((scope) => !this.opened.has(scope));
    for (const scope of scopes) this.opened.delete(scope);
    const older = [...this.opened];
    for (const scope of scopes) this.opened.add(scope);
    while (changed && older.length && this.shown().length > MOST_SHOWN) this.opened.delete(older.shift());
    return changed;
  }
}
