// Lays out the sections of charts, and offers each chart as a download. A chart is drawn when it comes into view.

const IMAGE_LINE = /.{1,100}(?=\s|$)|.{100}/gu; // a line of the text above a downloaded chart
const chartOfPlot = new Map();
const plotsInView = new Set();

function draw(plot) {
  const chart = chartOfPlot.get(plot);
  const isNew = !plot.data;
  const { data: traces, layout } = plotOf(chart);
  for (const trace of traces) trace.name &&= withLabels(trace.name);
  if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false; // so that a finger scrolls the page
  Plotly.react(plot, traces, layout, { displayModeBar: false, responsive: true, doubleClick: "autosize", showTips: false });
  if (!isNew) return;
  plot.on("plotly_relayout", (change) => {
    if (!Object.keys(change).some((key) => key.includes("range"))) return;
    const rangeOf = (axis) => (axis.autorange ? null : axis.range);
    chart.zoom = { x: rangeOf(plot.layout.xaxis), y: rangeOf(plot.layout.yaxis) };
    draw(plot);
  });
}

// Gives the table of `as_csv` in chart_data.py, for the checked arms and the zoomed range. It is never smoothed.
function csvOf(charts) {
  const formula = new RegExp(data.formula_pattern);
  const escapeFormula = (value) => (typeof value === "string" && formula.test(value) ? `'${value}` : value);
  const quote = (value) => (/[",\r\n]/.test(value ?? "") ? `"${value.replaceAll('"', '""')}"` : value ?? "");
  const rows = charts.flatMap((chart) => ofCheckedArms(chart.series).flatMap((series) => series.x.flatMap((x, i) => {
    const position = chart.categories.length ? chart.categories.indexOf(x) : x;
    if (chart.zoom?.x && (position < chart.zoom.x[0] || position > chart.zoom.x[1])) return [];
    return [[chart.name, series.arm, series.part, ...data.point_columns.map((name) => series[name]?.[i]), chart.note]];
  })));
  const header = ["chart", "arm", "part", ...data.point_columns, "note"];
  return [header, ...rows].map((row) => `${row.map(escapeFormula).map(quote).join(",")}\n`).join("");
}

// An image stands alone, so it carries the chart's name, its note and a legend.
async function downloadImage(chart, format) {
  const plot = plotOf(chart);
  const reach = smoothingReach(chart);
  const note = [chart.note, reach && `moving average of ${2 * reach + 1} points`].filter(Boolean).join("; ");
  const lines = (note.match(IMAGE_LINE) ?? []).map((line) => escapeHtml(line.trim()));
  const top = 50 + 16 * lines.length;
  const height = top + 370 + 20 * ofCheckedArms(chart.series).length;
  Object.assign(plot.layout, {
    showlegend: true, legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom" }, margin: { t: top, l: 20, r: 20 },
    title: { text: escapeHtml(chart.name), subtitle: { text: lines.join("<br>") }, x: 0.03, y: 1 - 14 / height, yanchor: "top" },
  });
  const href = await Plotly.toImage(plot, { format, width: 700, height, scale: format === "png" ? 2 : 1 });
  Object.assign(document.createElement("a"), { href, download: `${fileName(chart.name)}.${format}` }).click();
}

function addDownloadMenu(parent, chart) {
  const menu = Object.assign(addElement(parent, "details", "", "menu"), { name: "download" });
  Object.assign(addElement(menu, "summary", "↓"), { ariaLabel: `Download ${chart.name}`, title: "Download" });
  const choices = addElement(menu, "div");
  for (const format of ["svg", "png", "csv"]) {
    const save = () => {
      menu.open = false;
      return format === "csv" ? download(`${fileName(chart.name)}.csv`, csvOf([chart])) : downloadImage(chart, format);
    };
    addButton(choices, format.toUpperCase(), save).ariaLabel = `Download ${chart.name} as ${format.toUpperCase()}`;
  }
}

function addCharts(parent, charts, observer) {
  const grid = addElement(parent, "div", "", "charts");
  for (const chart of charts) {
    const figure = addElement(grid, "figure", "", "card");
    const caption = addElement(figure, "figcaption");
    addElement(caption, "span", chart.name);
    addDownloadMenu(caption, chart);
    if (chart.note) addElement(figure, "p", withLabels(chart.note), "note");
    const plot = addElement(figure, "div", "", "plot");
    chartOfPlot.set(plot, chart);
    observer.observe(plot);
  }
}

function setUpCharts() {
  const observer = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) {
      plotsInView[isIntersecting ? "add" : "delete"](target);
      if (isIntersecting) draw(target);
    }
  }, { rootMargin: "300px" });
  const redraw = () => plotsInView.forEach(draw);
  for (const arm of data.arms) {
    const label = addElement(byId("arms"), "label");
    arm.checkbox = Object.assign(addElement(label, "input"), { type: "checkbox", autocomplete: "off", checked: true });
    label.style.accentColor = arm.colour;
    addElement(label, "span", arm.runs.length > 1 ? `${arm.label} (${arm.runs.length} seeds)` : arm.label).title = arm.name;
  }
  for (const { title, open, more } of data.sections) {
    const section = Object.assign(addElement(byId("charts"), "section"), { id: fileName(title).toLowerCase() });
    addElement(byId("nav"), "a", title).href = `#${section.id}`;
    addElement(section, "h2", title);
    addCharts(section, open, observer);
    if (!more.length) continue;
    const details = addElement(section, "details", "", "more");
    addElement(details, "summary", counted(more.length, "more chart"));
    addCharts(details, more, observer);
  }
  addElement(byId("nav"), "a", "Samples").href = "#samples";
  byId("view").onchange = redraw;
  byId("view").open = getComputedStyle(byId("view").parentElement).position === "sticky"; // closed on a narrow screen
  byId("numbers").onclick = () => download("report.csv", csvOf([...chartOfPlot.values()]));
  addEventListener("beforeprint", () => [...chartOfPlot.keys()].filter((plot) => plot.checkVisibility()).forEach(draw));
}

setUpCharts();

