// Shows one sample of a tensor. Names and numbers enter the page only as text.

import { imageLayout, picture } from "./images.js";

const MOST_BARS = 10;
const MOST_VALUES = 24;

export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

/** A function that writes any of these values. All get the same decimals, so that they line up. */
function formatter(values) {
  const largest = Math.max(...values.map((x) => Math.abs(Number(x))));
  const decimals = Math.max(4 - Math.ceil(Math.log10(largest)), 0);
  let write = (x) => x.toFixed(decimals);
  if (values.every((x) => Number.isInteger(Number(x)))) write = String;
  else if (decimals > 7) write = (x) => x.toExponential(3);
  return (x) => write(x).replace("-", "−");
}

/** A short vector is shown whole and in order, and a long one by its largest elements. */
function bars(values) {
  const ranked = [...values.keys()].sort((a, b) => Number(values[b]) - Number(values[a]));
  const shown = values.length <= MOST_BARS ? [...values.keys()] : ranked.slice(0, MOST_BARS);
  const lo = Math.min(0, ...shown.map((index) => Number(values[index])));
  const span = Math.max(0, Number(values[ranked[0]])) - lo || 1;
  const formatted = formatter(shown.map((index) => values[index]));
  const rows = shown.map((index) => {
    const x = Number(values[index]);
    const bar = element("i", "");
    bar.style.marginLeft = `${(100 * (Math.min(x, 0) - lo)) / span}%`;
    bar.style.width = `${(100 * Math.abs(x)) / span}%`;
    const cells = [String(index), bar, formatted(values[index])].map((c) => element("span", "", c));
    return element("div", index === ranked[0] ? "largest" : "", ...cells);
  });
  const part = shown.length < values.length ? ` The ${shown.length} largest are shown.` : "";
  return [
    element("p", "note", "The largest is at index ", element("b", "", ranked[0]), `.${part}`),
    element("div", "bars", ...rows),
  ];
}

function listing(values) {
  const shown = [...values.slice(0, MOST_VALUES)];
  const cells = shown.map(formatter(shown)).map((text) => element("span", "", text));
  const rest = values.length - cells.length;
  const more = rest ? [element("p", "note", `And ${rest.toLocaleString("en")} more.`)] : [];
  return [element("div", "values", ...cells), ...more];
}

export function heading(port) {
  const type = element("span", "note", `${port.dtype} ${port.shape.join("×")}`);
  return element("h3", "", element("bdi", "", port.name), " ", type);
}

/** With `ranks`, a vector is taken to hold scores, unless its type is one for indices. */
export function tensorView(port, samples, index, { ranks = false, bgr = false } = {}) {
  const values = samples.slice(index * port.size, (index + 1) * port.size);
  const layout = imageLayout(port);
  const isVector = port.shape.filter((length) => length !== 1).length === 1;
  const holdsIndices = /^(u?int(32|64)|bool)$/.test(port.dtype);
  let parts;
  if (layout) parts = [picture(values, layout, bgr)];
  else parts = ranks && isVector && !holdsIndices ? bars(values) : listing(values);
  return element("div", "tensor", heading(port), ...parts);
}
