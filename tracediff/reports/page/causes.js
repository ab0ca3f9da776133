// One card for each finding. A finding of many causes shows one of them at a time.
const CARDS_AT_ONCE = 8;
const cards = [];

function worstElements(rows) {
  const row = (tag, cells) => html("tr", {}, cells.map((cell, index) => html(tag, index ? { class: "number" } : {}, cell)));
  return html("div", {}, html("h3", {}, "Worst elements"), html("div", { class: "scroller" }, html("table", { class: "worst" },
    html("thead", {}, row("th", ["Index", "Expected", "Actual", "Error"])),
    html("tbody", {}, rows.map((cells) => row("td", cells))))));
}

function causeDetails(finding, { tensor: place, place: where, wrong, pictures }) {
  const tensor = tensors[place];
  return [
    tensor.why && html("p", { class: "why" }, tensor.why),
    factList([
      ["tensor", finding.title && [html("code", {}, tensor.name), ` ${tensor.type}, ${where}`]],
      ["wrong", wrong],
      ["fused", tensor.region && `with nodes whose outputs are missing, so any may be at fault: ${tensor.region}`],
      ["spread", finding.inherited && `inherited by ${counted(finding.inherited, "tensor")}${finding.title ? " in all" : ""}`],
    ]),
    !report.isGolden && html("div", { class: "part" }, neighbourhood(tensor)),
    pictures ? [
      heatmaps(pictures.maps),
      html("div", { class: "part pair" }, histogram(pictures.histogram), worstElements(pictures.worst)),
    ] : html("p", { class: "part soft" }, "This report holds no values to draw for this cause."),
  ];
}

function findingCard(finding) {
  const first = tensors[finding.causes[0].tensor];
  const details = html("div");
  const select = html("select", { "aria-label": "Cause", onchange: () => show(select.selectedIndex) },
    finding.causes.map((cause) => html("option", {}, tensors[cause.tensor].name)));
  function show(index) {
    select.selectedIndex = index;
    details.replaceChildren();
    fill(details, {}, causeDetails(finding, finding.causes[index]));
  }
  const title = finding.title ? html("span", {}, finding.title) : [
    html("span", { class: "name" }, first.name),
    html("span", { class: "soft" }, [!report.isGolden && first.op, first.type, finding.causes[0].place].filter(Boolean).join(" · ")),
  ];
  const element = html("section", { class: "card finding", tabindex: -1 },
    html("div", { class: "bar" }, html("h2", {}, verdictLabel("cause"), title), finding.title && select), details);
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

function goToCause(tensor) {
  const isWanted = (cause) => cause.tensor === tensor.place;
  const index = report.findings.findIndex((finding) => finding.causes.some(isWanted));
  showCards([index]);
  cards[index].show(report.findings[index].causes.findIndex(isWanted));
  cards[index].element.focus({ preventScroll: true });
  cards[index].element.scrollIntoView();
}

function indexEntry(finding) {
  const first = tensors[finding.causes[0].tensor];
  const link = html("button", { type: "button", class: finding.title ? "name prose" : "name", onclick: () => goToCause(first) }, finding.title ?? first.name);
  return html("li", {}, html("b", { class: "cause" }, report.signs.cause), link,
    !finding.title && html("span", {}, first.op), html("span", { class: "soft" }, first.why ?? finding.causes[0].wrong));
}

function setUpCauses() {
  byId("index").hidden = report.findings.length < 2;
  byId("index").append(...report.findings.slice(0, CARDS_AT_ONCE).map(indexEntry));
  showCards([...report.findings.keys()].slice(0, CARDS_AT_ONCE));
}
