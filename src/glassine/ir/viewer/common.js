// Elements and numbers. Strings only ever become text nodes, so no name from a model can act as markup.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

const tag = (name, attributes = {}, ...children) => filled(document.createElement(name), attributes, children);
const shape = (name, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
const button = (attributes, ...children) => tag("button", { type: "button", ...attributes }, ...children);
const byId = (id) => document.getElementById(id);

const clamp = (number, low, high) => Math.min(Math.max(number, low), high);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const shortened = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const heat = (seconds, most) => `--heat:${most ? Math.round((100 * seconds) / most) : 0}%`;

// A time to three figures, or to as many as tell it from one that is `apart` seconds away.
function duration(seconds, apart = seconds) {
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  const figures = 3 + clamp(Math.floor(Math.log10(seconds / apart)) || 0, 0, 6);
  return `${Number((seconds * scale).toPrecision(figures))} ${unit}`;
}

function zoomButtons(zoom, fit) {
  return [
    button({ "aria-label": "Zoom out", title: "Zoom out (-)", onclick: () => zoom(0.8) }, "−"),
    button({ "aria-label": "Zoom in", title: "Zoom in (+)", onclick: () => zoom(1.25) }, "+"),
    button({ title: "Show all of it (0)", onclick: () => fit() }, "Fit"),
  ];
}

function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(actions, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key]();
  });
}

// Call `move` with each stretch that the pointer drags. The click that ends a drag is no click.
function onDrag(element, move) {
  let [last, isDrag] = [null, false];
  element.addEventListener("pointerdown", (event) => ([last, isDrag] = [event.button ? null : event, false]));
  addEventListener("pointermove", (event) => {
    if (!event.buttons) last = null;
    if (event.pointerId !== last?.pointerId) return;
    const [dx, dy] = [event.x - last.x, event.y - last.y];
    if (!isDrag && Math.hypot(dx, dy) < 4) return;
    element.setPointerCapture(event.pointerId);
    [last, isDrag] = [event, true];
    move(dx, dy);
  });
  addEventListener("pointerup", () => (last = null));
  element.addEventListener("click", (event) => isDrag && event.stopImmediatePropagation(), { capture: true });
}

function pointerIn(element, event) {
  const { left, top } = element.getBoundingClientRect();
  return { x: event.clientX - left, y: event.clientY - top };
}
