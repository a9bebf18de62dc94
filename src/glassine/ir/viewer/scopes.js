// The tree of name scopes. Only what is open gets laid out, which is why a model of any size stays smooth.

const MOST_CHILDREN = 40; // in a scope with more, neighbours are grouped
const GROUP_SIZE = 24;
const MOST_SHOWN = 250; // beyond this, the scopes that were opened longest ago close again
const FIRST_SHOWN = 12;

class Tree {
  constructor(boxes) {
    this.leaves = boxes.map((box, number) => {
      return { box, number, label: box.name, seconds: box.seconds, count: 1, didNotRun: box.did_not_run };
    });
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
    this.root = Tree.scope("", Tree.grouped(root.children.map(Tree.tidy)));
    const within = (scope) => scope.children.flatMap((item) => (item.children ? [item, ...within(item)] : [item]));
    this.items = within(this.root);
    this.items.forEach((item, id) => (item.id = id));
    this.opened = new Set(); // the oldest first
    while (this.shown().length < FIRST_SHOWN) {
      const closed = this.shown().filter((item) => item.children && !this.opened.has(item));
      if (!closed.length) break;
      this.opened.add(Tree.hottest(closed));
    }
  }

  static hottest(items) {
    return items.reduce((a, b) => ((b.seconds - a.seconds || b.count - a.count) > 0 ? b : a));
  }

  // A scope that holds one thing is that thing.
  static tidy(item) {
    if (!item.children) return item;
    const children = item.children.map(Tree.tidy);
    if (children.length > 1) return Tree.scope(item.label, Tree.grouped(children));
    if (children[0].children) children[0].label = `${item.label}/${children[0].label}`;
    return children[0];
  }

  static scope(label, children) {
    const total = (key) => children.reduce((sum, child) => sum + child[key], 0);
    const didNotRun = children.every((child) => child.didNotRun);
    const scope = { label, children, seconds: total("seconds"), count: total("count"), didNotRun };
    for (const child of children) child.parent = scope;
    return scope;
  }

  // Return few enough items to lay out. The model's own scopes go into groups only if they alone are too many.
  static grouped(items) {
    if (items.length <= MOST_CHILDREN) return items;
    const stretches = [[]]; // of loose nodes, with a scope between each two
    for (const item of items) {
      if (item.children) stretches.push([item], []);
      else stretches.at(-1).push(item);
    }
    const scopes = items.filter((item) => item.children);
    if (!scopes.length || scopes.length >= MOST_CHILDREN) return Tree.cut(items, MOST_CHILDREN);
    const room = MOST_CHILDREN - scopes.length;
    const loose = stretches.filter((stretch) => stretch.length && !stretch[0].children);
    if (loose.length > room) return [...scopes, ...Tree.cut(loose.flat(), room)];
    const share = Math.min(Math.floor(room / loose.length), 3);
    return stretches.flatMap((stretch) => Tree.cut(stretch, share));
  }

  // Group neighbours, and then those groups, until at most `most` are left.
  static cut(items, most) {
    if (items.length <= most) return items;
    const count = Math.ceil(items.length / GROUP_SIZE);
    const edge = (at) => Math.round((at * items.length) / count);
    const groups = Array.from({ length: count }, (_, at) => Tree.group(items.slice(edge(at), edge(at + 1))));
    return Tree.cut(groups, most);
  }

  // A group is named for what it holds: its first and last scope, or else the operators that take the most time.
  static group(children) {
    const members = children.flatMap((child) => child.members ?? [child]);
    const names = members.filter((item) => item.children).map((item) => item.label);
    const operators = new Map();
    for (const { box, seconds } of members.filter((item) => item.box)) {
      const [time, count] = operators.get(box.op) ?? [0, 0];
      operators.set(box.op, [time + seconds, count + 1]);
    }
    const ranked = [...operators].sort(([, a], [, b]) => b[0] - a[0] || b[1] - a[1]).map(([op]) => op);
    const byOperators = ranked.slice(0, 2).join(", ") + (ranked.length > 2 ? ", …" : "");
    const label = names.length > 1 ? `${names[0]} … ${names.at(-1)}` : (names[0] ?? byOperators);
    return Object.assign(Tree.scope(label, children), { members });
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
