// Turns a `Chart` of chart_data.py into Plotly's traces and layout. `chart.zoom` has the ranges that the user chose.

const MIN_POINTS_TO_SMOOTH = 60;
const SMOOTHING_SHARE = 1 / 40; // of the points, on each side
const MAX_WRAPPED_LABELS = 5; // more categories than this get slanted labels instead

// Plotly would interpret tags and entities in a name.
const escapeHtml = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
const armOf = (item) => data.arms.find((arm) => arm.name === item.arm);
const ofCheckedArms = (items) => items.filter((item) => armOf(item).checkbox.checked);
const labelOf = (series) => escapeHtml(series.part ? `${series.arm}, ${series.part}` : series.arm);

// How many points on each side of a point are averaged with it.
function smoothingReach(chart) {
  const points = Math.max(...chart.series.map((series) => series.x.length));
  const isSmoothed = byId("smooth").checked && chart.kind === "lines" && points >= MIN_POINTS_TO_SMOOTH;
  return isSmoothed ? Math.round(points * SMOOTHING_SHARE) : 0;
}

function movingAverage(values, reach) {
  return values.map((_, i) => {
    const near = values.slice(Math.max(0, i - reach), i + reach + 1);
    return near.reduce((sum, value) => sum + value) / near.length;
  });
}

function lineTraces(series, chart) {
  const { x, value, std } = series;
  const { colour } = armOf(series);
  const reach = x.length >= MIN_POINTS_TO_SMOOTH ? smoothingReach(chart) : 0;
  const shape = chart.kind === "stairs" ? "hv" : "linear";
  const backdrop = (y, line) => ({ x, y, mode: "lines", line: { shape, ...line }, hoverinfo: "skip", showlegend: false });
  const traces = [];
  if (std) { // the band of one standard deviation is the area between two invisible lines
    const edge = (sign) => backdrop(movingAverage(value.map((mean, i) => mean + sign * std[i]), reach), { width: 0 });
    traces.push(edge(-1), { ...edge(1), fill: "tonexty", fillcolor: colour + "1f" });
  }
  if (reach) traces.push(backdrop(value, { width: 1, color: colour + "24" })); // so that a spike stays in sight
  const hasMarkers = x.length === 1 || (x.length <= 12 && chart.kind === "lines");
  return [...traces, {
    x, y: movingAverage(value, reach), name: labelOf(series), mode: hasMarkers ? "lines+markers" : "lines",
    marker: { size: 5 }, line: { color: colour, shape, width: series.dotted ? 1 : 2, dash: series.dotted ? "dot" : "solid" },
  }];
}

function categoryTraces(series, chart) {
  const { value, std, low, high } = series;
  const trace = { name: labelOf(series), x: series.x.map(escapeHtml), y: value, marker: { color: armOf(series).colour } };
  if (chart.kind === "bars") return [{ ...trace, type: "bar", error_y: { array: std ?? [], thickness: 1, width: 0 } }];
  const distances = (ends) => ends.map((end, i) => (end === null ? null : Math.abs(end - value[i])));
  return [{ ...trace, mode: "markers", error_y: { array: distances(high), arrayminus: distances(low), width: 2 } }];
}

function xAxisOf(chart) {
  if (chart.categories.length) {
    const names = chart.categories.map(escapeHtml);
    const ticktext = names.length <= MAX_WRAPPED_LABELS ? names.map((name) => name.replace(/ (?=\S+$)/, "<br>")) : names;
    return { type: "category", categoryorder: "array", categoryarray: names, tickvals: names, ticktext, showgrid: false };
  }
  // Steps and tokens are whole numbers, so no tick may fall between two of them.
  const ends = chart.zoom?.x ?? chart.series.flatMap(({ x }) => [x[0], x.at(-1)]);
  return { tickformat: ",d", ...(Math.max(...ends) - Math.min(...ends) < 8 ? { dtick: 1 } : { nticks: 7 }) };
}

function plotOf(chart) {
  const hasCategories = chart.categories.length > 0;
  const traces = ofCheckedArms(chart.series).flatMap((series) => (hasCategories ? categoryTraces : lineTraces)(series, chart));
  const shapes = ofCheckedArms(chart.vertical_lines).map((line) => ({
    type: "line", x0: line.x, x1: line.x, yref: "paper", y0: 0, y1: 1,
    line: { width: 1, dash: "dash", color: armOf(line).colour },
  }));
  const axis = (range) => ({
    automargin: true, gridcolor: "#eef1f5", zerolinecolor: "#aab2c0", ...(range ? { range: [...range] } : { autorange: true }),
  });
  const layout = {
    showlegend: false, hovermode: "x", hoverlabel: { namelength: 40 }, margin: { l: 10, r: 10, t: 10, b: 10 },
    scattermode: hasCategories ? "group" : "overlay", shapes,
    font: { size: 11, color: "#5b6577", family: getComputedStyle(document.body).fontFamily },
    xaxis: { ...axis(chart.zoom?.x), ...xAxisOf(chart), zeroline: false, title: { text: chart.x_label, standoff: 4 } },
    yaxis: { ...axis(chart.zoom?.y), exponentformat: "e", hoverformat: ".4~g", rangemode: hasCategories ? "tozero" : "normal" },
  };
  return { data: traces, layout };
}

