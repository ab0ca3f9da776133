// Expected, actual and error side by side. pictures.py says what the cells are.
const [WRONG, PADDING] = [1, 2];
const CANVAS_WIDTH = 720;
// With this few wrong cells in a map, each is ringed, so that a lone one cannot be missed.
const MOST_RINGED = 6;

function decoded(text, Type) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = characters.charCodeAt(index);
  return new Type(bytes.buffer);
}

function themeColour(name) {
  const probe = document.body.appendChild(html("i", { style: `color: var(--${name})` }));
  const colour = getComputedStyle(probe).color;
  probe.remove();
  return colour;
}

// Where the colours saturate. Outliers, masks and attention's peaks would wash out all the rest.
function colourLimit(values) {
  const sizes = values.map(Math.abs).filter((size) => size > 0 && size < 1e30).sort();
  const [median, high] = [0.5, 0.98].map((share) => sizes[Math.floor(sizes.length * share)]);
  return sizes.length ? clamp(8 * median, high / 50, high) : null;
}

// The index of a channel's elements, with `row` and `column` as the text of the picture's axes.
function indexText(maps, channel, row, column) {
  const index = maps.shape.map(() => 0);
  for (let axis = maps.axes[0] - 1; axis >= 0; axis--) {
    index[axis] = channel === null && maps.shape[axis] > 1 ? ":" : channel % maps.shape[axis];
    if (channel !== null) channel = Math.floor(channel / maps.shape[axis]);
  }
  if (maps.axes.length === 2) index[maps.axes[0]] = row;
  if (maps.axes.length) index[maps.axes.at(-1)] = column;
  return `[${index}]`;
}

function heatmaps(maps) {
  const Floats = maps.bytes === 8 ? Float64Array : Float32Array;
  const all = { expected: decoded(maps.expected, Floats), actual: decoded(maps.actual, Floats), state: decoded(maps.state, Uint8Array) };
  const [rows, columns] = maps.size.map((size, axis) => Math.ceil(size / maps.block[axis]));
  const height = Math.round(CANVAS_WIDTH * clamp(Math.max(maps.size[0] / maps.size[1], rows / 200), 0.3, 0.72));
  const [cellWidth, cellHeight] = [CANVAS_WIDTH / columns, height / rows];
  const folded = maps.axes.length < 2;
  // With several channels, the first plane is the worst of them all at each place.
  const planes = maps.channelCount > 1 ? [null, ...maps.channels] : maps.channels;
  const readout = html("p", { class: "readout", "aria-live": "polite" });
  let plane = planes.indexOf(maps.worstChannel), shown, current = null;

  const panels = ["expected", "actual", "error"].map((kind) => ({
    kind,
    scale: html("span", { class: "scale" }),
    canvas: html("canvas", {
      width: CANVAS_WIDTH, height, role: "application", tabindex: kind === "error" ? 0 : -1,
      "aria-label": `Heatmap of ${kind}. Arrow keys read its cells.`,
      onpointermove: hover, onpointerleave: () => pointAt(null), onkeydown: press,
    }),
  }));

  // In whole pixels, so that no seam shows between cells.
  function rectangle(cell) {
    const [row, column] = [Math.floor(cell / columns), cell % columns];
    const [left, right] = [column, column + 1].map((edge) => Math.round(edge * cellWidth));
    const [top, bottom] = [row, row + 1].map((edge) => Math.round(edge * cellHeight));
    return [left, top, right - left, bottom - top];
  }

  function paint({ kind, canvas, scale }, limit, colours) {
    const context = canvas.getContext("2d");
    context.clearRect(0, 0, canvas.width, canvas.height);
    shown[kind].forEach((value, cell) => {
      if (shown.state[cell] === PADDING || (kind === "error" && shown.state[cell] !== WRONG)) return;
      const strength = Math.min(Math.abs(value) / limit, 1);
      const finite = Number.isFinite(value);
      context.fillStyle = !finite ? colours.ink : kind === "error" ? colours.unchecked : value < 0 ? colours.match : colours.cause;
      context.globalAlpha = !finite ? 1 : kind === "error" ? 0.25 + 0.75 * strength : strength;
      context.fillRect(...rectangle(cell));
    });
    Object.assign(context, { globalAlpha: 1, strokeStyle: colours.ink, lineWidth: 3 });
    for (const cell of shown.wrong.length <= MOST_RINGED && Math.min(cellWidth, cellHeight) < 40 ? shown.wrong : []) {
      const [left, top] = rectangle(cell);
      context.beginPath();
      context.ellipse(left + cellWidth / 2, top + cellHeight / 2, cellWidth * 0.7 + 14, cellHeight * 0.7 + 14, 0, 0, 2 * Math.PI);
      context.stroke();
    }
    if (current !== null) context.strokeRect(...rectangle(current));
    const signed = kind !== "error";
    scale.replaceChildren(signed ? figure(-limit, 2) : "0", html("i", { class: signed ? "signed" : "unsigned" }), figure(limit, 2));
  }

  function draw() {
    const colours = Object.fromEntries(["ink", "match", "cause", "unchecked"].map((name) => [name, themeColour(name)]));
    for (const panel of panels) paint(panel, panel.kind === "error" ? shown.errorLimit : shown.limit, colours);
  }

  function choose(chosen) {
    plane = chosen;
    const part = (values) => values.subarray(plane * rows * columns, (plane + 1) * rows * columns);
    const [expected, actual, state] = [all.expected, all.actual, all.state].map(part);
    const error = actual.map((value, cell) => Math.abs(value - expected[cell]));
    const wrong = [...state.keys()].filter((cell) => state[cell] === WRONG);
    const errorLimit = wrong.reduce((most, cell) => Number.isFinite(error[cell]) ? Math.max(most, error[cell]) : most, 0) || 1;
    shown = { expected, actual, state, error, wrong, errorLimit, limit: colourLimit(expected) ?? colourLimit(actual) ?? 1 };
    pointAt(null);
  }

  function describeMaps() {
    const [high, wide] = maps.block;
    const odd = [shown.expected, shown.actual].some((values) => !values.every(Number.isFinite));
    return [
      folded ? `Folded into rows of ${grouped(maps.size[1])}.` : `${maps.size.map(grouped).join(" × ")}: axis ${maps.axes[0]} down, axis ${maps.axes[1]} across.`,
      high * wide > 1 && `Each cell shows the worst of ${high} × ${wide} elements.`,
      !report.isGolden && "Expected is the right result for the backend's own inputs.",
      "Right elements show no error.",
      odd && "NaN and Inf have the colour of the text.",
    ].filter(Boolean).join(" ");
  }

  function describeCell(cell) {
    const [row, column] = [Math.floor(cell / columns), cell % columns];
    const span = (place, axis) => {
      const [from, size] = [place * maps.block[axis], maps.block[axis]];
      return size > 1 ? `${from}:${Math.min(from + size, maps.size[axis])}` : from;
    };
    const flat = row * maps.block[0] * maps.size[1] + column * maps.block[1];
    const where = folded
      ? (maps.block[0] * maps.block[1] > 1 ? "near " : "") + indexText(maps, 0, 0, flat)
      : indexText(maps, planes[plane], span(row, 0), span(column, 1));
    const values = panels.map(({ kind }) => `${kind} ${figure(shown[kind][cell], kind === "error" ? 3 : 7)}`);
    return [where, ...values, shown.state[cell] === WRONG ? "wrong" : "right"].join(" · ");
  }

  function pointAt(cell) {
    current = cell === null || shown.state[cell] === PADDING ? null : cell;
    readout.textContent = current === null ? describeMaps() : describeCell(current);
    draw();
  }

  const cellAt = (row, column) => clamp(Math.floor(row), 0, rows - 1) * columns + clamp(Math.floor(column), 0, columns - 1);

  function hover({ offsetX, offsetY, target }) {
    const cell = cellAt(offsetY / target.clientHeight * rows, offsetX / target.clientWidth * columns);
    if (cell !== current) pointAt(cell);
  }

  function press(event) {
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!step) return;
    event.preventDefault();
    pointAt(current === null ? shown.wrong[0] ?? 0 : cellAt(current / columns + step[0], current % columns + step[1]));
  }

  function channelChoice() {
    const options = planes.map((channel, index) => html("option", {}, channel === null
      ? "All channels: the worst at each place"
      : `${indexText(maps, channel, ":", ":")} · ${grouped(maps.wrongCounts[index - 1])} wrong`));
    const select = html("select", { "aria-label": "Channel", onchange: () => choose(select.selectedIndex) }, options);
    select.selectedIndex = plane;
    const kept = maps.channels.length < maps.channelCount ? `; the worst ${grouped(maps.channels.length)} are listed` : "";
    const text = `${grouped(maps.wrongChannelCount)} of ${grouped(maps.channelCount)} channels wrong${kept}`;
    return html("div", { class: "controls" }, select, html("span", { class: "soft" }, text));
  }

  choose(plane);
  return html("div", { class: "part heatmaps", onthemechange: draw },
    maps.channelCount > 1 && channelChoice(),
    html("div", { class: "maps" }, panels.map(({ kind, canvas, scale }) =>
      html("figure", {}, html("figcaption", {}, kind[0].toUpperCase() + kind.slice(1), scale), canvas))),
    readout);
}
