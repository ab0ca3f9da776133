// The report's data, and the pieces that every part of the page is made of. Text from the
// report only ever becomes a text node, never markup.
const report = JSON.parse(document.getElementById("data").textContent);
const tensors = report.tensors;
tensors.forEach((tensor, place) => {
  Object.assign(tensor, { place, readers: [] });
  // JSON holds NaN and Infinity as strings. Either is an error beyond measure.
  for (const key of ["error", "local"]) if (typeof tensor[key] === "string") tensor[key] = Infinity;
});
for (const tensor of tensors) {
  for (const input of tensor.inputs) if (typeof input === "number") tensors[input].readers.push(tensor);
}

const MOST_NEIGHBOURS = 6;
const byId = (id) => document.getElementById(id);
const grouped = (count) => count.toLocaleString("en-US");
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(2)) if (child) element.append(child);
  return element;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function figure(value, digits = 5) {
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "Inf");
  const size = Math.abs(value);
  const plain = !size || (size >= 1e-3 && size < 1e6);
  return plain ? String(Number(value.toPrecision(digits))) : value.toExponential(digits - 1);
}

function errorText(error) {
  if (error === undefined) return "–";
  return error && Number.isFinite(error) ? error.toExponential(1) : figure(error);
}

function verdictLabel(verdict) {
  return html("span", { class: `verdict ${verdict}` }, `${report.signs[verdict]} ${verdict}`);
}

// A long name wraps after its separators.
const wrappable = (name) => name.split(/(?<=[/._])/).flatMap((part) => [part, html("wbr")]);

function tensorLink(tensor) {
  return html("button", { type: "button", class: "name", onclick: () => goTo(tensor) }, wrappable(tensor.name));
}

// Pairs of a label and its content; those with no content are left out.
function factList(pairs) {
  const present = pairs.filter(([, content]) => content);
  return html("dl", { class: "facts" }, present.map(([label, content]) => [html("dt", {}, label), html("dd", {}, content)]));
}

// A node between what it reads and what reads it.
function neighbourhood(tensor) {
  const box = (title, ...details) => html("div", { class: "box" }, title, html("small", {}, ...details));
  const tensorBox = (other) => box(tensorLink(other), verdictLabel(other.verdict), ` · ${other.op} · ${other.type}`);
  const inputBox = (input) => typeof input === "number"
    ? tensorBox(tensors[input])
    : box(html("code", {}, wrappable(input.name)), `${input.state || "not compared"} ${input.shape}`);
  const column = (items, draw, otherwise) => html("div", {},
    items.slice(0, MOST_NEIGHBOURS).map(draw),
    items.length > MOST_NEIGHBOURS && html("span", { class: "soft" }, `and ${grouped(items.length - MOST_NEIGHBOURS)} more`),
    !items.length && html("span", { class: "soft" }, otherwise));
  const arrow = () => html("span", { class: "soft", "aria-hidden": true }, "→");
  const own = box([html("b", {}, tensor.op, " "), html("code", {}, wrappable(tensor.node))],
    ...tensor.attributes.map((attribute) => [html("span", {}, attribute), " "]));
  own.classList.toggle("own", tensor.verdict === "cause");
  return html("div", { class: "around" },
    column(tensor.inputs, inputBox, "no inputs"), arrow(), html("div", {}, own), arrow(),
    column(tensor.readers, tensorBox, report.notReached ? "no reader was reached" : "no reader in this report"));
}
