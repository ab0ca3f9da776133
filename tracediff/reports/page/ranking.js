// For a converted model: its nodes, the most harmful first.
const RANKED_AT_ONCE = 10;

function setUpRanking() {
  if (!report.ranking.length) return;
  const row = ([place, effect, error, op, node], rank) => html("tr", {},
    html("td", { class: "number soft" }, grouped(rank + 1)),
    html("td", { class: "number" }, effect),
    html("td", { class: "number" }, error),
    html("td", {}, op),
    html("td", { class: "wide" }, tensorLink(tensors[place], node)));
  const rows = html("tbody");
  const headings = [["Rank", "number"], ["Effect on the outputs", "number"], ["Local error", "number"], ["Operator", ""], ["Node", "wide"]];
  fill(byId("ranking"), {}, [
    html("div", { class: "scroller" }, html("table", {},
      html("thead", {}, html("tr", {}, headings.map(([text, kind]) => html("th", { class: kind }, text)))), rows)),
    withRest(rows, report.ranking, row, RANKED_AT_ONCE, "node"),
  ]);
}
