// Error against execution order. Each series is one path, so 10,000 tensors draw as fast as ten.
const MARGIN = { left: 52, right: 14, top: 14, bottom: 40 };
// Zero and infinity have no place on a log scale; each gets a rail this far outside it.
const RAIL = 20;
// The powers of ten that the scale may span. It always reaches 1, so that rounding looks small.
const [LOWEST, HIGHEST] = [-12, 6];

// A matching constant is left out: an epsilon that fp16 cannot hold would be the tallest peak.
const plotted = tensors.filter((tensor) => tensor.inputs.length || tensor.verdict !== "match" || !tensor.error);

// As the report writes a relative error: a percentage where that reads well.
const powerLabel = (power) => power >= -3 && power <= 0 ? `${figure(10 ** (power + 2))}%` : figure(10 ** power, 1).replace("0.0001", "1e-04");

function errorScale(top, bottom) {
  let least = Infinity, most = 0, infinite = false;
  for (const tensor of plotted) {
    for (const error of [tensor.error, tensor.local]) {
      if (error === Infinity) infinite = true;
      else if (error) [least, most] = [Math.min(least, error), Math.max(most, error)];
    }
  }
  const high = clamp(Math.ceil(Math.log10(most)), 0, HIGHEST);
  const low = clamp(Math.floor(Math.log10(least)), LOWEST, -4);
  const [from, to] = [bottom - RAIL, infinite ? top + RAIL : top];
  const y = (error) => {
    if (!error) return bottom;
    if (error === Infinity) return top;
    return from + (to - from) * (clamp(Math.log10(error), low, high) - low) / (high - low);
  };
  const ticks = [[0, "exact"]];
  const step = Math.ceil((high - low) / 8);
  for (let power = high - high % step; power >= low; power -= step) ticks.push([10 ** power, powerLabel(power)]);
  if (infinite) ticks.push([Infinity, "NaN/Inf"]);
  return { y, ticks };
}

function orderTicks(most) {
  const rough = tensors.length / most;
  const unit = 10 ** Math.max(Math.floor(Math.log10(rough)), 0);
  const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough);
  return Array.from({ length: Math.floor(tensors.length / step) }, (_, index) => (index + 1) * step);
}

function causeMarker(x, y, small) {
  return svg("g", { class: "marker", transform: `translate(${x} ${y}) scale(${small ? 0.65 : 1})` },
    svg("circle", { r: 8 }), svg("path", { d: "M-3-3 3 3M-3 3 3-3" }));
}

function setUpChart() {
  const chart = byId("chart");
  const causes = tensors.filter((tensor) => tensor.verdict === "cause");
  const cursor = svg("line", { class: "cursor", visibility: "hidden" });
  const hint = "Relative L2 error of each tensor. Click a point, or use the arrow keys and Enter, to open it.";
  let x, y, slot, drawnWidth, current = null;

  function draw() {
    const { width, height } = chart.getBoundingClientRect();
    if (width === drawnWidth) return;
    drawnWidth = width;
    const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
    const scale = errorScale(MARGIN.top, bottom);
    slot = (right - MARGIN.left) / tensors.length;
    x = (tensor) => MARGIN.left + (tensor.place + 0.5) * slot;
    y = scale.y;
    const point = (tensor, key) => `${x(tensor).toFixed(1)} ${y(tensor[key]).toFixed(1)}`;
    const dots = (key, chosen, kind, size) => svg("path", {
      class: `dots ${kind}`, "stroke-width": size, d: chosen.map((tensor) => `M${point(tensor, key)}h0`).join(""),
    });
    // Shapes and indices are exact all through a model; the line would zigzag down to each.
    const inexact = plotted.filter((tensor) => tensor.error);
    const line = inexact.map((tensor, index) => (index ? "L" : "M") + point(tensor, "error")).join("");
    const strip = (verdict) => svg("path", {
      class: `strip ${verdict}`,
      d: tensors.filter((tensor) => tensor.verdict === verdict).map((tensor) => {
        const size = Math.max(slot > 5 ? slot - 1 : slot, verdict === "cause" ? 3 : 0);
        const tall = verdict === "cause" ? 14 : 6;
        return `M${(x(tensor) - size / 2).toFixed(2)} ${bottom + 14 - tall / 2}h${size.toFixed(2)}v${tall}h${-size.toFixed(2)}z`;
      }).join(""),
    });
    const crowded = causes.length > 30;
    const size = clamp(slot / 2, 2.5, 6);
    chart.replaceChildren();
    fill(chart, {}, [
      scale.ticks.map(([error, label]) => [
        svg("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(error), y2: y(error) }),
        svg("text", { x: MARGIN.left - 4, y: y(error) + 4, "text-anchor": "end" }, label),
      ]),
      svg("text", { x: MARGIN.left - 4, y: height - 6, "text-anchor": "end" }, "node"),
      orderTicks(width / 90).map((count) =>
        svg("text", { x: x(tensors[count - 1]), y: height - 6, "text-anchor": "middle" }, grouped(tensors[count - 1].number || ""))),
      line && svg("path", { class: "piled-area", d: `${line}V${bottom}H${x(inexact[0])}z` }),
      line && svg("path", { class: "piled-line", d: line }),
      dots("local", plotted.filter((tensor) => tensor.local), "local-dots", size),
      dots("error", plotted.filter((tensor) => tensor.error === 0 || (tensor.error && (slot > 4 || inexact.length === 1))), "piled-dots", size),
      ["missing", "match", "inherited", "unchecked", "cause"].map(strip),
      !crowded && causes.map((tensor) =>
        svg("line", { class: "stem", x1: x(tensor), x2: x(tensor), y1: causeY(tensor), y2: bottom + 10 })),
      cursor,
      causes.map((tensor) => causeMarker(x(tensor), causeY(tensor), crowded)),
    ]);
    fill(cursor, { y1: MARGIN.top, y2: bottom + 18 }, []);
  }

  // A cause with a wrong shape has no error to plot, and stands at the top.
  const causeY = (tensor) => tensor.error === undefined ? MARGIN.top : y(tensor.error);

  function pointAt(tensor) {
    current = tensor;
    fill(cursor, tensor ? { visibility: "visible", x1: x(tensor), x2: x(tensor) } : { visibility: "hidden" }, []);
    byId("readout").replaceChildren(...(tensor ? [
      verdictLabel(tensor.verdict), " ", html("b", {}, tensor.name),
      ` · ${tensor.op} · piled up ${errorText(tensor, "error")} · local ${errorText(tensor, "local")}`,
    ] : [hint]));
  }

  // Where many tensors share a pixel, the pointer means a cause's marker, else the nearest point.
  function nearest(event) {
    const box = chart.getBoundingClientRect();
    const [left, top] = [event.clientX - box.left, event.clientY - box.top];
    const closest = (candidates, distance) => candidates.reduce((a, b) => distance(b) < distance(a) ? b : a);
    const fromMarker = (tensor) => Math.hypot(x(tensor) - left, causeY(tensor) - top);
    const marked = causes.filter((tensor) => fromMarker(tensor) <= 8);
    if (marked.length) return closest(marked, fromMarker);
    const place = clamp(Math.floor((left - MARGIN.left) / slot), 0, tensors.length - 1);
    const reach = Math.floor(3 / slot);
    return closest(tensors.slice(Math.max(place - reach, 0), place + reach + 1), (tensor) =>
      Math.hypot(x(tensor) - left, Math.min(Math.abs(y(tensor.error) - top), Math.abs(y(tensor.local || tensor.error) - top))));
  }

  function press(event) {
    const place = current ? current.place : -1;
    const target = {
      ArrowRight: place + 1, ArrowLeft: place - 1, Home: 0, End: tensors.length - 1,
      ArrowDown: causes.find((cause) => cause.place > place)?.place ?? place,
      ArrowUp: causes.findLast((cause) => cause.place < place)?.place ?? place,
    }[event.key];
    if (target !== undefined) pointAt(tensors[clamp(target, 0, tensors.length - 1)]);
    else if (event.key === "Enter" && current) goTo(current);
    else return;
    event.preventDefault();
  }

  fill(chart, {
    onpointermove: (event) => pointAt(nearest(event)),
    onpointerleave: () => pointAt(null),
    onclick: (event) => goTo(nearest(event)),
    onkeydown: press,
  }, []);
  draw();
  pointAt(null);
  new ResizeObserver(draw).observe(chart);
}
