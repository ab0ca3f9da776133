// Expected, actual and error side by side. pictures.py says what the cells are.
const [WRONG, PADDING] = [1, 2];
const CANVAS_WIDTH = 720;
// With this few wrong cells in a map, each is ringed, so that a lone one cannot be missed.
const MOST_RINGED = 6;
// In the canvas's pixels. A wrong row or column stays in sight however many there are.
const THINNEST_WRONG = 10;
const ARRAYS = { float32: Float32Array, float64: Float64Array, int64: BigInt64Array, uint64: BigUint64Array };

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
  const sizes = Float64Array.from(values, (value) => Math.abs(Number(value))).filter((size) => size > 0 && size < 1e30).sort();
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

// A close-up of the wrong rows or columns comes first, where there is one.
function heatmapViews(views) {
  const holder = html("div");
  const show = (index) => holder.replaceChildren(heatmaps(views[index], views.length > 1 && select));
  const select = html("select", { "aria-label": "View", onchange: () => {
    show(select.selectedIndex);
    select.focus();
  } }, html("option", {}, "Close-up of the wrong elements"), html("option", {}, "The whole tensor"));
  show(0);
  return holder;
}

function heatmaps(maps, viewChoice) {
  const Values = ARRAYS[maps.type];
  const all = { expected: decoded(maps.expected, Values), actual: decoded(maps.actual, Values), state: decoded(maps.state, Uint8Array) };
  const [rows, columns] = maps.size.map((size, axis) => Math.ceil(size / maps.block[axis]));
  const height = Math.round(CANVAS_WIDTH * clamp(Math.max(maps.size[0] / maps.size[1], rows / 200), 0.3, 0.72));
  const [cellWidth, cellHeight] = [CANVAS_WIDTH / columns, height / rows];
  const folded = maps.axes.length < 2;
  // With several wrong channels, the first plane is the worst of them all at each place.
  const planes = maps.wrongChannelCount > 1 ? [null, ...maps.channels] : maps.channels;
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
  function rectangle(cell, least = 0) {
    const [row, column] = [Math.floor(cell / columns), cell % columns];
    const [left, right] = [column, column + 1].map((edge) => Math.round(edge * cellWidth));
    const [top, bottom] = [row, row + 1].map((edge) => Math.round(edge * cellHeight));
    const [wide, high] = [Math.max(right - left, least), Math.max(bottom - top, least)];
    return [Math.min(left, CANVAS_WIDTH - wide), Math.min(top, height - high), wide, high];
  }

  function paint({ kind, canvas, scale }, limit, colours) {
    const context = canvas.getContext("2d");
    context.clearRect(0, 0, canvas.width, canvas.height);
    shown[kind].forEach((exact, cell) => {
      const value = Number(exact);
      if (shown.state[cell] === PADDING || (kind === "error" && shown.state[cell] !== WRONG)) return;
      const strength = Math.min(Math.abs(value) / limit, 1);
      const finite = Number.isFinite(value);
      context.fillStyle = !finite ? colours.ink : kind === "error" ? colours.unchecked : value < 0 ? colours.match : colours.cause;
      context.globalAlpha = !finite ? 1 : kind === "error" ? 0.25 + 0.75 * strength : strength;
      context.fillRect(...rectangle(cell, kind === "error" ? THINNEST_WRONG : 0));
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
    const [below, above] = signed && shown.isClipped ? ["≤ ", "≥ "] : ["", ""];
    scale.replaceChildren(signed ? below + figure(-limit, 3) : "0", html("i", { class: signed ? "signed" : "unsigned" }), above + figure(limit, 3));
  }

  function draw() {
    const colours = Object.fromEntries(["ink", "match", "cause", "unchecked"].map((name) => [name, themeColour(name)]));
    for (const panel of panels) paint(panel, panel.kind === "error" ? shown.errorLimit : shown.limit, colours);
  }

  function choose(chosen) {
    plane = chosen;
    const part = (values) => values.subarray(plane * rows * columns, (plane + 1) * rows * columns);
    const [expected, actual, state] = [all.expected, all.actual, all.state].map(part);
    const error = Float64Array.from(actual, (value, cell) => Math.abs(Number(value - expected[cell])));
    const wrong = [...state.keys()].filter((cell) => state[cell] === WRONG);
    const errorLimit = wrong.reduce((most, cell) => Number.isFinite(error[cell]) ? Math.max(most, error[cell]) : most, 0) || 1;
    const limit = colourLimit(expected) ?? colourLimit(actual) ?? 1;
    const any = (test) => [expected, actual].some((values) => values.some((value) => test(Math.abs(Number(value)))));
    const [isClipped, hasNonFinite] = [any((size) => size > limit && size < Infinity), any((size) => !Number.isFinite(size))];
    shown = { expected, actual, state, error, wrong, errorLimit, limit, isClipped, hasNonFinite };
    pointAt(null);
  }

  function describeMaps() {
    const [high, wide] = maps.block;
    const part = ["Rows", "Columns"].map((noun, axis) => maps.size[axis] < maps.whole[axis]
      && `${noun} ${maps.start[axis]} to ${maps.start[axis] + maps.size[axis] - 1} only.`);
    return [
      folded ? `Folded into rows of ${grouped(maps.size[1])}.` : `${maps.whole.map(grouped).join(" × ")}: axis ${maps.axes[0]} down, axis ${maps.axes[1]} across.`,
      ...part,
      high * wide > 1 && `Each cell shows the worst of ${high} × ${wide} elements.`,
      !report.isGolden && "Expected is the right result for the backend's own inputs.",
      "Right elements show no error.",
      shown.isClipped && `Values beyond ±${figure(shown.limit, 3)} have the full colour.`,
      shown.hasNonFinite && "NaN and Inf have the colour of the text.",
    ].filter(Boolean).join(" ");
  }

  function describeCell(cell) {
    const [row, column] = [Math.floor(cell / columns), cell % columns];
    const span = (place, axis) => {
      const [from, size] = [maps.start[axis] + place * maps.block[axis], maps.block[axis]];
      return size > 1 ? `${from}:${Math.min(from + size, maps.start[axis] + maps.size[axis])}` : from;
    };
    const flat = row * maps.block[0] * maps.size[1] + column * maps.block[1];
    const where = folded
      ? (maps.block[0] * maps.block[1] > 1 ? "near " : "") + indexText(maps, 0, 0, flat)
      : indexText(maps, planes[plane], span(row, 0), span(column, 1));
    const [expected, actual] = toldApart(shown.expected[cell], shown.actual[cell]);
    const values = [`expected ${expected}`, `actual ${actual}`, `error ${figure(shown.error[cell], 3)}`];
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
      ? "All wrong channels: the worst at each place"
      : `${indexText(maps, channel, ":", ":")} · ${grouped(maps.wrongCounts[index - planes.length + maps.channels.length])} wrong`));
    const select = html("select", { "aria-label": "Channel", onchange: () => choose(select.selectedIndex) }, options);
    select.selectedIndex = plane;
    const kept = maps.channels.length < maps.wrongChannelCount ? `; the worst ${grouped(maps.channels.length)} are listed` : "";
    const text = `${grouped(maps.wrongChannelCount)} of ${grouped(maps.channelCount)} channels wrong${kept}`;
    return [select, html("span", { class: "soft" }, text)];
  }

  choose(plane);
  return html("div", { class: "part heatmaps", onthemechange: draw },
    html("div", { class: "controls" }, viewChoice, maps.channelCount > 1 && channelChoice()),
    html("div", { class: "maps" }, panels.map(({ kind, canvas, scale }) =>
      html("figure", {}, html("figcaption", {}, kind[0].toUpperCase() + kind.slice(1), scale), canvas))),
    readout);
}
