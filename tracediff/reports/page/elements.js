// The report's data, and the pieces that every part of the page is made of. Text from the
// report only ever becomes a text node, never markup.
const report = JSON.parse(document.getElementById("data").textContent);
const tensors = report.tensors;
tensors.forEach((tensor, place) => {
  Object.assign(tensor, { place, readers: [] });
  // JSON holds NaN and Infinity as strings. Both are plotted as an infinite error.
  for (const key of ["error", "local"]) if (typeof tensor[key] === "string") tensor[key] = Infinity;
});
for (const tensor of tensors) {
  for (const input of tensor.inputs) if (typeof input === "number") tensors[input].readers.push(tensor);
}

const MOST_NEIGHBOURS = 6;
const MOST_ADDED = 200;
const tensorNamed = (name) => tensors.find((tensor) => tensor.name === name);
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

// As Python's "g" format, in which the rest of the report is written.
function figure(value, digits = 5) {
  if (typeof value === "bigint") return String(value);
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "Inf");
  const [mantissa, power] = value.toExponential(digits - 1).split("e");
  if (power >= -4 && power < digits) return String(Number(value.toPrecision(digits)));
  return `${mantissa.replace(/\.0*$|(\.\d*[1-9])0*$/, "$1")}e${power[0]}${power.slice(1).padStart(2, "0")}`;
}

// Two values, with as many digits as it takes to see how they differ.
function toldApart(expected, actual) {
  let digits = 5;
  while (digits < 17 && expected !== actual && figure(expected, digits - 1) === figure(actual, digits - 1)) digits++;
  return [figure(expected, digits), figure(actual, digits)];
}

const errorText = (tensor, key) => tensor[`${key}Text`] ?? "–";

// Draws the first items into `list`, and returns a button that says how many are left and adds them.
function withRest(list, items, draw, first, noun) {
  let count = 0;
  const button = html("button", { type: "button", class: "rest", onclick: () => add(MOST_ADDED).querySelector("button")?.focus() });
  function add(most) {
    const added = items.slice(count, count + most).map((item, index) => draw(item, count + index));
    list.append(...added);
    count += added.length;
    button.hidden = count === items.length;
    button.textContent = `Show more: ${counted(items.length - count, noun)} left`;
    return added[0];
  }
  add(first);
  return button;
}

function verdictLabel(verdict, text = verdict) {
  return html("span", { class: `verdict ${verdict}` }, `${report.signs[verdict]} ${text}`);
}

// A long name wraps after its separators.
const wrappable = (name) => name.split(/(?<=[/._])/).flatMap((part) => [part, html("wbr")]);

function tensorLink(tensor, text = tensor.name) {
  return html("button", { type: "button", class: "name", onclick: () => goTo(tensor) }, wrappable(text));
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
  const column = (items, draw, noun, otherwise) => {
    const list = html("div");
    const rest = withRest(list, items, draw, MOST_NEIGHBOURS, noun);
    return fill(list, {}, [items.length ? rest : html("span", { class: "soft" }, otherwise)]);
  };
  const arrow = () => html("span", { class: "soft", "aria-hidden": true }, "→");
  const own = box([html("b", {}, tensor.op, " "), html("code", {}, wrappable(tensor.node))],
    ...tensor.attributes.map((attribute) => [html("span", {}, attribute), " "]));
  own.classList.toggle("own", tensor.verdict === "cause");
  return html("div", { class: "around" },
    column(tensor.inputs, inputBox, "input", "no inputs"), arrow(), html("div", {}, own), arrow(),
    column(tensor.readers, tensorBox, "reader", report.notReached ? "no reader was reached" : "no reader in this report"));
}
