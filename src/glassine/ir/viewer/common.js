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
const byId = (id) => document.getElementById(id);

const clamp = (number, low, high) => Math.min(Math.max(number, low), high);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const shortened = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);
const heat = (seconds, most) => `--heat:${most ? Math.round((100 * seconds) / most) : 0}%`;

function duration(seconds) {
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${Number((seconds * scale).toPrecision(3))} ${unit}`;
}
