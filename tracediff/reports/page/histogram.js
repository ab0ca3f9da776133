// Elements by the size of their error. Counts are on a log scale too, so that a single one shows.
function histogram({ low, high, right, wrong }) {
  const [width, height, left, top, bottom, gap] = [520, 200, 36, 8, 180, 26];
  const last = right.length - 1;
  const slot = (width - left - 2 * gap - 16) / right.length;
  // The first bar counts the exact elements and the last the infinite errors; both stand apart.
  const x = (bar) => left + 8 + bar * slot + (bar > 0 ? gap : 0) + (bar === last ? gap : 0);
  const decades = Math.max(Math.ceil(Math.log10(Math.max(...right, ...wrong))), 1);
  const y = (count) => bottom - (bottom - top) * (Math.log10(count) + 0.4) / (decades + 0.4);
  const label = (at, text) => svg("text", { x: at, y: height - 4, "text-anchor": "middle" }, text);
  const parts = [svg("line", { class: "grid", x1: left, x2: width, y1: bottom, y2: bottom })];
  for (let power = 0; power <= decades; power++) {
    const at = y(10 ** power);
    const text = (10 ** power).toLocaleString("en-US", { notation: "compact" });
    parts.push(svg("line", { class: "grid", x1: left, x2: width, y1: at, y2: at }), svg("text", { x: left - 5, y: at + 4, "text-anchor": "end" }, text));
  }
  for (let power = low; power <= high; power += Math.ceil((high - low) / 7)) {
    parts.push(label(x(1) + (power - low) / (high - low) * (last - 1) * slot, figure(10 ** power, 3)));
  }
  parts.push(label(x(0) + slot / 2, "0"), wrong[last] > 0 && label(x(last) + slot / 2, "Inf"));
  right.forEach((_, bar) => {
    const present = [["match", "right", right[bar]], ["cause", "wrong", wrong[bar]]].filter(([, , count]) => count);
    const size = (slot - 1) / present.length;
    present.forEach(([kind, word, count], index) => parts.push(svg("rect",
      { class: kind, x: x(bar) + index * size, y: y(count), width: size, height: bottom - y(count) },
      svg("title", {}, `${grouped(count)} ${word}`))));
  });
  const total = (counts) => grouped(counts.reduce((sum, count) => sum + count));
  const description = `Histogram of errors: ${total(right)} right and ${total(wrong)} wrong elements`;
  return html("div", {},
    html("div", { class: "bar" }, html("h3", {}, "Elements by absolute error"), html("p", { class: "legend" },
      html("span", {}, html("b", { class: "match" }, "■ "), `${total(right)} right`),
      html("span", {}, html("b", { class: "cause" }, "■ "), `${total(wrong)} wrong`))),
    svg("svg", { class: "histogram", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": description }, parts));
}
