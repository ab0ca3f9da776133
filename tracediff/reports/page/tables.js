// The tables that come as markup. Long ones start short, and their links open tensors.
function setUpTables() {
  for (const table of document.querySelectorAll("table[data-noun]")) {
    const body = table.tBodies[0];
    const rows = [...body.rows];
    body.replaceChildren();
    table.parentElement.after(withRest(body, rows, (row) => row, Number(table.dataset.first), table.dataset.noun));
    table.addEventListener("click", ({ target }) => {
      const tensor = tensorNamed(target.dataset.tensor);
      if (tensor) goTo(tensor);
    });
  }
}
