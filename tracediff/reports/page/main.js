// The address says which tensor is open, so that it can be sent to someone, and Back works.
const addressOf = (tensor) => `#tensor=${encodeURIComponent(tensor.name)}`;

let openedAddress;

function openAddress() {
  openedAddress = location.hash;
  const tensor = tensorNamed(new URLSearchParams(location.hash.slice(1)).get("tensor"));
  if (tensor) (tensor.verdict === "cause" ? showCause : showRow)(tensor);
}

function goTo(tensor) {
  location.hash = addressOf(tensor);
  openAddress();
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
setUpTables();
if (tensors.length) {
  byId("overview").hidden = byId("tensors").hidden = false;
  setUpChart();
  setUpCauses();
  setUpTable();
}
byId("as-text")?.remove();
addEventListener("hashchange", () => location.hash !== openedAddress && openAddress());
openAddress();
