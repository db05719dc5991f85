// Draws the charts with Plotly, and offers them as downloads. A chart is a `Chart` of chart_data.py.

// Plotly would interpret tags and entities in a name.
const escapeHtml = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
const armOf = (item) => data.arms.find((arm) => arm.name === item.arm);
const ofCheckedArms = (items) => items.filter((item) => armOf(item).checkbox.checked);
const labelOf = (series) => escapeHtml(series.part ? `${series.arm}, ${series.part}` : series.arm);

function lineTraces(series, kind) {
  const { x, value, std } = series;
  const { colour } = armOf(series);
  const shape = kind === "stairs" ? "hv" : "linear";
  const line = {
    x, y: value, name: labelOf(series), mode: x.length > 12 || kind === "stairs" ? "lines" : "lines+markers",
    line: { color: colour, shape, width: series.dotted ? 1 : 2, dash: series.dotted ? "dot" : "solid" },
  };
  if (!std) return [line];
  // The band of one standard deviation is the area between two invisible lines.
  const edge = (sign) => ({
    x, y: value.map((mean, i) => mean + sign * std[i]), mode: "lines", line: { width: 0, shape },
    hoverinfo: "skip", showlegend: false,
  });
  return [edge(-1), { ...edge(1), fill: "tonexty", fillcolor: colour + "26" }, line];
}

function categoryTraces(series, kind) {
  const { value, std, low, high } = series;
  const trace = { name: labelOf(series), x: series.x.map(escapeHtml), y: value, marker: { color: armOf(series).colour } };
  if (kind === "bars") return [{ ...trace, type: "bar", error_y: { array: std ?? [], thickness: 1, width: 0 } }];
  const distances = (ends) => ends.map((end, i) => (end === null ? null : Math.abs(end - value[i])));
  return [{ ...trace, mode: "markers", error_y: { array: distances(high), arrayminus: distances(low), width: 2 } }];
}

function plotOf(chart) {
  const hasCategories = chart.categories.length > 0;
  const tracesOf = hasCategories ? categoryTraces : lineTraces;
  const traces = ofCheckedArms(chart.series).flatMap((series) => tracesOf(series, chart.kind));
  const shapes = ofCheckedArms(chart.vertical_lines).map((line) => ({
    type: "line", x0: line.x, x1: line.x, yref: "paper", y0: 0, y1: 1,
    line: { width: 1, dash: "dash", color: armOf(line).colour },
  }));
  const xaxis = { automargin: true, zeroline: false, title: { text: chart.x_label, standoff: 4 } };
  if (hasCategories) Object.assign(xaxis, { type: "category", categoryarray: chart.categories.map(escapeHtml) });
  const layout = {
    showlegend: false, hovermode: "x", hoverlabel: { namelength: -1 }, margin: { l: 10, r: 10, t: 10, b: 10 },
    scattermode: hasCategories ? "group" : "overlay", font: { size: 11 }, shapes, xaxis,
    yaxis: { automargin: true, exponentformat: "e", rangemode: hasCategories ? "tozero" : "normal" },
  };
  return { data: traces, layout };
}

// Gives the same table as `as_csv` in chart_data.py, for the arms that are checked.
function csvOf(charts) {
  const formula = new RegExp(data.formula_pattern);
  const escapeFormula = (value) => (typeof value === "string" && formula.test(value) ? `'${value}` : value);
  const quote = (value) => (/[",\r\n]/.test(value ?? "") ? `"${value.replaceAll('"', '""')}"` : value ?? "");
  const rows = charts.flatMap((chart) => ofCheckedArms(chart.series).flatMap((series) => series.x.map(
    (_, i) => [chart.name, series.arm, series.part, ...data.point_columns.map((name) => series[name]?.[i])],
  )));
  const header = ["chart", "arm", "part", ...data.point_columns];
  return [header, ...rows].map((row) => `${row.map(escapeFormula).map(quote).join(",")}\n`).join("");
}

async function downloadImage(chart, format) {
  const plot = plotOf(chart);
  Object.assign(plot.layout, { showlegend: true, title: { text: escapeHtml(chart.name) }, margin: { t: 50 } });
  const href = await Plotly.toImage(plot, { format, width: 700, height: 420, scale: format === "png" ? 2 : 1 });
  Object.assign(document.createElement("a"), { href, download: `${fileName(chart.name)}.${format}` }).click();
}

function setUpCharts() {
  if (!data.charts.length) addElement(byId("charts"), "p", "No step has finished yet.");
  for (const change of data.changes) addElement(byId("changes"), "li", change);
  const plots = data.charts.map((chart) => {
    const figure = addElement(byId("charts"), "figure");
    const caption = addElement(figure, "figcaption");
    addElement(caption, "span", chart.name);
    for (const format of ["svg", "png"]) addButton(caption, format, () => downloadImage(chart, format));
    addButton(caption, "csv", () => download(`${fileName(chart.name)}.csv`, csvOf([chart])));
    if (chart.note) addElement(figure, "div", chart.note, "note");
    return addElement(figure, "div", "", "plot");
  });
  const draw = () => data.charts.forEach((chart, i) => {
    Plotly.react(plots[i], { ...plotOf(chart), config: { displayModeBar: false, responsive: true } });
  });
  for (const arm of data.arms) {
    const label = addElement(byId("arms"), "label");
    arm.checkbox = Object.assign(addElement(label, "input"), { type: "checkbox", checked: true, onchange: draw });
    label.style.color = label.style.accentColor = arm.colour;
    addElement(label, "span", ` ${arm.name}${arm.runs > 1 ? ` (${arm.runs} seeds)` : ""}`);
  }
  byId("numbers").onclick = () => download("report.csv", csvOf(data.charts));
  draw();
}

setUpCharts();
