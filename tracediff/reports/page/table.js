// Every tensor, a page at a time, so that the table stays quick at any length.
const ROWS_IN_PAGE = 50;
const WORST_FIRST = ["cause", "inherited", "unchecked", "missing", "match"];
const FILTERS = ["search", "verdict-filter", "op-filter"];
const view = { rows: tensors, page: 0, sort: "place", descending: false, selected: null };

function compareBy(key) {
  if (key === "verdict") return (a, b) => WORST_FIRST.indexOf(a.verdict) - WORST_FIRST.indexOf(b.verdict);
  if (["place", "error", "local"].includes(key)) return (a, b) => (a[key] ?? -1) - (b[key] ?? -1) || 0;
  const collator = new Intl.Collator("en", { numeric: true });
  return (a, b) => collator.compare(a[key], b[key]);
}

// Graph inputs and weights have no row, so their names find the nodes that read them.
function searchedText(tensor) {
  const given = tensor.inputs.filter((input) => typeof input !== "number").map((input) => input.name);
  return [tensor.name, tensor.node, tensor.op, ...given].join(" ").toLowerCase();
}

function chooseRows() {
  const [search, verdict, op] = FILTERS.map((id) => byId(id).value);
  const words = search.toLowerCase().split(" ").filter(Boolean);
  const compare = compareBy(view.sort);
  view.rows = tensors
    .filter((tensor) => (!verdict || tensor.verdict === verdict) && (!op || tensor.op === op))
    .filter((tensor) => words.every((word) => searchedText(tensor).includes(word)))
    .sort(view.descending ? (a, b) => compare(b, a) : compare);
  showPage(0);
}

function detailsRow(tensor) {
  const finding = html("button", { type: "button", onclick: () => goTo(tensor) }, "Open the finding");
  return html("tr", { class: "details" }, html("td", { colspan: 7 }, neighbourhood(tensor), factList([
    ["began at", tensor.origin !== undefined && tensorLink(tensors[tensor.origin])],
    ["fused with", tensor.region],
    ["why", tensor.why],
    ["", tensor.verdict === "cause" && finding],
  ])));
}

function tensorRows(tensor) {
  const open = tensor === view.selected;
  const toggle = () => {
    view.selected = open ? null : tensor;
    showPage(view.page);
    byId(`tensor-${tensor.place}`).focus();
  };
  const name = html("button", { type: "button", class: "name", id: `tensor-${tensor.place}`, "aria-expanded": open, onclick: toggle }, tensor.name);
  return [
    html("tr", { class: open ? "selected" : "" },
      html("td", { class: "number soft" }, tensor.number ? grouped(tensor.number) : "–"),
      html("td", {}, verdictLabel(tensor.verdict)),
      html("td", { class: "wide" }, name),
      html("td", {}, tensor.op),
      html("td", { class: "soft" }, tensor.type),
      html("td", { class: "number" }, errorText(tensor, "error")),
      html("td", { class: "number" }, errorText(tensor, "local"))),
    ...(open ? [detailsRow(tensor)] : []),
  ];
}

function showPage(page) {
  view.page = page;
  const first = page * ROWS_IN_PAGE;
  const shown = view.rows.slice(first, first + ROWS_IN_PAGE);
  byId("rows").replaceChildren(...shown.flatMap(tensorRows));
  byId("row-count").textContent = shown.length
    ? `${grouped(first + 1)}–${grouped(first + shown.length)} of ${counted(view.rows.length, "tensor")}`
    : "No tensor fits these filters.";
  byId("previous").disabled = !page;
  byId("next").disabled = first + shown.length >= view.rows.length;
}

function filterByVerdict(verdict) {
  for (const id of FILTERS) byId(id).value = id === "verdict-filter" ? verdict : "";
  chooseRows();
}

function showRow(tensor) {
  if (!view.rows.includes(tensor)) filterByVerdict("");
  view.selected = tensor;
  showPage(Math.floor(view.rows.indexOf(tensor) / ROWS_IN_PAGE));
  byId(`tensor-${tensor.place}`).focus({ preventScroll: true });
  byId(`tensor-${tensor.place}`).scrollIntoView({ block: "center" });
}

function sortBy(button) {
  const key = button.dataset.sort;
  view.descending = key === view.sort ? !view.descending : ["error", "local"].includes(key);
  view.sort = key;
  document.querySelector("[aria-sort]").removeAttribute("aria-sort");
  button.parentElement.setAttribute("aria-sort", view.descending ? "descending" : "ascending");
  chooseRows();
}

function setUpTable() {
  const options = (values) => values.map((value) => html("option", { value }, value));
  fill(byId("verdict-filter"), {}, options(WORST_FIRST));
  fill(byId("op-filter"), {}, options([...new Set(tensors.map((tensor) => tensor.op))].sort()));
  for (const id of FILTERS) byId(id).addEventListener("input", chooseRows);
  for (const button of document.querySelectorAll("[data-sort]")) button.addEventListener("click", () => sortBy(button));
  for (const button of document.querySelectorAll("[data-verdict]")) {
    button.addEventListener("click", () => {
      filterByVerdict(button.dataset.verdict);
      byId("verdict-filter").focus({ preventScroll: true });
      byId("tensors").scrollIntoView();
    });
  }
  for (const [id, step] of [["previous", -1], ["next", 1]]) {
    byId(id).addEventListener("click", () => {
      showPage(view.page + step);
      byId("rows").querySelector("button").focus({ preventScroll: true });
      byId("tensors").scrollIntoView();
    });
  }
  chooseRows();
}
