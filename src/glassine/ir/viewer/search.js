// Finding boxes and constants by name, exactly or nearly.

const MOST_SLIPS = 4;

class Index {
  constructor(panes) {
    const boxes = panes.flatMap((pane) =>
      pane.tree.leaves.map((leaf) => {
        const { name, op, scope, facts } = leaf.box;
        return { heading: pane.picture.title, pane, leaf, name, terms: [op, ...scope, ...(facts.Outputs ?? [])] };
      }),
    );
    const constants = panes.flatMap((pane) =>
      Object.entries(pane.picture.constants).flatMap(([name, readers]) => {
        const entry = { heading: "Weights and constants", pane, name, terms: ["Constant"], isConstant: true };
        return readers.length ? readers.map((number) => ({ ...entry, leaf: pane.tree.leaves[number] })) : [entry];
      }),
    );
    this.entries = [...boxes, ...constants];
    for (const entry of this.entries) entry.text = [entry.name, ...entry.terms].join(" ").toLowerCase();
  }

  // The entries that have all the words, the one with just that name first.
  find(words) {
    const isExact = (entry) => entry.name.toLowerCase() === words.join(" ");
    const found = this.entries.filter((entry) => words.every((word) => entry.text.includes(word)));
    return found.sort((a, b) => isExact(b) - isExact(a));
  }

  // The entries that would have all the words but for a few slips, the nearest first.
  near(words) {
    const slips = (word, { text }) => (text.includes(word) ? 0 : Index.slips(word, text));
    const scored = this.entries.map((entry) => [words.reduce((sum, word) => sum + slips(word, entry), 0), entry]);
    const near = scored.filter(([count]) => count < Infinity);
    return near.sort(([a, one], [b, other]) => a - b || one.name.length - other.name.length).map(([, entry]) => entry);
  }

  // The fewest letters to add, drop, change or swap to make `word` a part of `text`, or Infinity if too many.
  static slips(word, text) {
    const most = Math.min(Math.floor(word.length / 3), MOST_SLIPS);
    let fewest = 0;
    let [older, above, row] = [0, 0, 0].map(() => new Int32Array(text.length + 1));
    for (let i = 1; i <= word.length; i++) {
      fewest = row[0] = i;
      const [letter, previous] = [word.charCodeAt(i - 1), i > 1 ? word.charCodeAt(i - 2) : -1];
      for (let j = 1; j <= text.length; j++) {
        row[j] = Math.min(above[j] + 1, row[j - 1] + 1, above[j - 1] + (letter === text.charCodeAt(j - 1) ? 0 : 1));
        const isSwap = j > 1 && previous === text.charCodeAt(j - 1) && letter === text.charCodeAt(j - 2);
        if (isSwap) row[j] = Math.min(row[j], older[j - 2] + 1);
        fewest = Math.min(fewest, row[j]);
      }
      if (fewest > most) return Infinity;
      [older, above, row] = [above, row, older];
    }
    return fewest;
  }
}
