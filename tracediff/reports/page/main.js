function goTo(tensor) {
  if (tensor.verdict === "cause") goToCause(tensor);
  else goToRow(tensor);
}

function setUpTheme() {
  const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
  const style = document.documentElement.style;
  // A canvas does not follow the style sheet.
  const repaint = () => document.querySelectorAll(".heatmaps").forEach((maps) => maps.dispatchEvent(new Event("themechange")));
  systemIsDark.addEventListener("change", repaint);
  byId("theme").hidden = false;
  byId("theme").addEventListener("click", () => {
    const isDark = style.colorScheme ? style.colorScheme === "dark" : systemIsDark.matches;
    style.colorScheme = isDark ? "light" : "dark";
    repaint();
  });
}

setUpTheme();
if (tensors.length) {
  byId("overview").hidden = byId("tensors").hidden = false;
  setUpChart();
  setUpCauses();
  setUpTable();
}
byId("as-text").remove();
