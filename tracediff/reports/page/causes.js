// One card for each finding. A finding of many causes shows one of them at a time.
const CARDS_AT_ONCE = 8;
const cards = [];

function worstElements(rows) {
  const row = (tag, cells) => html("tr", {}, cells.map((cell, index) => html(tag, index ? { class: "number" } : {}, cell)));
  return html("div", {}, html("h3", {}, "Worst elements"), html("div", { class: "scroller" }, html("table", { class: "worst" },
    html("thead", {}, row("th", ["Index", "Expected", "Actual", "Error"])),
    html("tbody", {}, rows.map((cells) => row("td", cells))))));
}

function causeDetails(finding, { tensor: place, place: where, wrong, written, growth, worst, pictures }) {
  const tensor = tensors[place];
  return [
    tensor.why && html("p", { class: "why" }, tensor.why),
    factList([
      ["tensor", finding.title && [html("code", {}, tensor.name), ` ${tensor.type}, ${where}`]],
      ...written,
      ["wrong", wrong !== tensor.why && wrong],
      ["baseline", finding.label === "known" ? "lists this cause, so it does not fail the run" : growth && `has it smaller: ${growth}`],
      ["fused", tensor.region && `with nodes whose outputs are missing, so any may be at fault: ${tensor.region}`],
      ["spread", finding.inherited && `inherited by ${counted(finding.inherited, "tensor")}${finding.title ? " in all" : ""}`],
    ]),
    !report.isGolden && html("div", { class: "part" }, neighbourhood(tensor)),
    pictures && heatmapViews(pictures.views),
    worst.length > 0 && html("div", { class: "part pair" }, pictures && histogram(pictures.histogram), worstElements(worst)),
    !pictures && html("p", { class: "part soft" }, "This report has no heatmap for this cause."),
  ];
}

function findingCard(finding) {
  const first = tensors[finding.causes[0].tensor];
  const details = html("div");
  const chosen = () => tensors[finding.causes[select.selectedIndex].tensor];
  const select = html("select", { "aria-label": "Cause", onchange: () => {
    show(select.selectedIndex);
    // The address follows, with no step for Back and no jump.
    if (location.protocol !== "about:") history.replaceState(null, "", openedAddress = addressOf(chosen()));
  } }, finding.causes.map((cause) => html("option", {}, tensors[cause.tensor].name)));
  // In a notebook's frame, following the link itself would load the notebook's address.
  const link = html("a", { onclick: (event) => {
    event.preventDefault();
    goTo(chosen());
  } }, "Link to this cause");
  let shown;
  function show(index) {
    if (index === shown) return;
    shown = select.selectedIndex = index;
    link.href = addressOf(chosen());
    details.replaceChildren();
    fill(details, {}, causeDetails(finding, finding.causes[index]));
  }
  const title = finding.title ? html("span", {}, finding.title) : [
    html("span", { class: "name" }, first.name),
    html("span", { class: "soft" }, [!report.isGolden && first.op, first.type, finding.causes[0].place].filter(Boolean).join(" · ")),
  ];
  const element = html("section", { class: "card finding", tabindex: -1 },
    html("div", { class: "bar" }, html("h2", {}, verdictLabel("cause", finding.label), title),
      html("div", { class: "controls" }, finding.title && select, link)), details);
  show(0);
  return { element, show };
}

// Cards are made as they are asked for: a backend can have thousands of causes.
function showCards(indices) {
  for (const index of indices) cards[index] ??= findingCard(report.findings[index]);
  const hidden = [...report.findings.keys()].filter((index) => !cards[index]);
  const more = html("button", { type: "button", class: "more" }, `Show more: ${counted(hidden.length, "finding")} left`);
  more.addEventListener("click", () => {
    showCards(hidden.slice(0, CARDS_AT_ONCE));
    cards[hidden[0]].element.focus();
  });
  byId("causes").replaceChildren(...cards.flatMap((card) => card.element), ...(hidden.length ? [more] : []));
}

function showCause(tensor) {
  const isWanted = (cause) => cause.tensor === tensor.place;
  const index = report.findings.findIndex((finding) => finding.causes.some(isWanted));
  if (!cards[index]) showCards([index]);
  cards[index].show(report.findings[index].causes.findIndex(isWanted));
  cards[index].element.focus({ preventScroll: true });
  cards[index].element.scrollIntoView();
}

function indexEntry(finding) {
  const first = tensors[finding.causes[0].tensor];
  const link = html("button", { type: "button", class: finding.title ? "name prose" : "name", onclick: () => goTo(first) }, finding.title ?? first.name);
  return html("li", {}, html("b", { class: "cause" }, `${report.signs.cause}${finding.label === "known" ? " known" : ""}`), link,
    !finding.title && html("span", {}, first.op), html("span", { class: "soft" }, first.why ?? finding.causes[0].wrong));
}

function setUpCauses() {
  byId("index").hidden = report.findings.length < 2;
  const list = html("ul", { "aria-label": "Findings" });
  byId("index").append(list, withRest(list, report.findings, indexEntry, CARDS_AT_ONCE, "finding"));
  showCards([...report.findings.keys()].slice(0, CARDS_AT_ONCE));
}
