// The lists of the details pane. A long one is drawn a part at a time, and the arrow keys walk through its rows.

const FIRST_ROWS = 40;
const MORE_ROWS = 200;

function listing(heading, entries, drawRow, first = FIRST_ROWS) {
  const rows = (from, count) => {
    const left = entries.length - from - count;
    const onclick = ({ currentTarget }) => {
      const next = rows(from + count, MORE_ROWS);
      currentTarget.replaceWith(...next);
      next[0].focus();
    };
    const label = left > MORE_ROWS ? `Show ${MORE_ROWS} more of ${left.toLocaleString("en")}` : `Show ${left} more`;
    const more = left > 0 ? [button({ class: "more", onclick }, label)] : [];
    return [...entries.slice(from, from + count).map(drawRow), ...more];
  };
  return entries.length ? [tag("h3", {}, heading), ...rows(0, first)] : [];
}

function paragraphs(heading, lines, first) {
  return listing(heading, lines, (line) => tag("p", {}, line), first);
}

// Move the focus up or down by a row. Above the first row is the search field.
function walkRows(direction) {
  const rows = [...byId("details").querySelectorAll("button")];
  const at = rows.indexOf(document.activeElement) + direction;
  const row = at < 0 ? byId("search") : rows[at];
  if (direction > 0 && row?.matches(".more") && row.previousSibling.matches("button")) row.click();
  else row?.focus();
}
