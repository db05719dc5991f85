"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#555555"];
const PAGE_SIZE = 40;

// All text enters the page here, as text.
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

// Plotly reads tags and entities in names.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

function metricChart(name, arms) {
  const traces = arms.filter((arm) => Object.hasOwn(arm.series, name)).flatMap((arm) => {
    const { step, mean, std } = arm.series[name];
    const mode = step.length > 12 ? "lines" : "lines+markers";
    const line = { x: step, y: mean, mode, name: plain(arm.name), line: { color: arm.colour, width: 2 } };
    if (!std) return [line];
    const edge = (sign) => ({
      x: step, y: mean.map((value, i) => value + sign * std[i]), mode: "lines", line: { width: 0 }, hoverinfo: "skip",
    });
    return [edge(-1), { ...edge(1), fill: "tonexty", fillcolor: arm.colour + "26" }, line];
  });
  return [traces, {}];
}

function lengthChart(arms) {
  const traces = arms.flatMap((arm) => ["first", "last"].filter((end) => arm.lengths[end]).map((end) => ({
    x: arm.lengths.tokens, y: arm.lengths[end], mode: "lines", name: `${plain(arm.name)}, ${end} steps`,
    line: { color: arm.colour, shape: "hvh", width: end === "last" ? 2 : 1, dash: end === "last" ? "solid" : "dot" },
  })));
  const shapes = [...new Set(arms.flatMap((arm) => arm.caps))].map((cap) => ({
    type: "line", x0: cap, x1: cap, yref: "paper", y0: 0, y1: 1, line: { width: 1, dash: "dash" },
    label: { text: "cap", textposition: "end", textangle: 0, xanchor: "right", yanchor: "top" },
  }));
  return [traces, { shapes, yaxis: { tickformat: ".0%", automargin: true } }];
}

function phaseChart(arms) {
  const phases = [...new Set(arms.flatMap((arm) => Object.keys(arm.phases)))];
  const traces = arms.map((arm) => ({
    type: "bar", name: plain(arm.name), x: phases.map(plain), y: phases.map((phase) => arm.phases[phase]),
    marker: { color: arm.colour },
  }));
  return [traces, {}];
}

function setUpCharts() {
  const charts = data.charts.map((name) => [name, (arms) => metricChart(name, arms)]);
  if (data.arms.some((arm) => arm.lengths.last)) {
    const place = data.charts.indexOf("rollout/truncated_fraction") + 1;
    charts.splice(place, 0, ["response length: first steps dotted, last solid", lengthChart]);
  }
  if (data.arms.some((arm) => Object.keys(arm.phases).length)) charts.push(["seconds a step, by phase", phaseChart]);
  if (!charts.length) add(byId("charts"), "p", "No step has ended yet.");
  const plots = charts.map(([title]) => {
    const figure = add(byId("charts"), "figure");
    add(figure, "figcaption", title);
    return add(figure, "div", "", "plot");
  });
  const draw = () => charts.forEach(([, chart], i) => {
    const [traces, own] = chart(data.arms.filter((arm) => arm.box.checked));
    const layout = {
      showlegend: false, hovermode: "x", hoverlabel: { namelength: -1 }, margin: { l: 10, r: 10, t: 10, b: 10 },
      xaxis: { automargin: true, zeroline: false }, yaxis: { automargin: true, exponentformat: "e" }, ...own,
    };
    Plotly.react(plots[i], traces, layout, { displayModeBar: false, responsive: true });
  });
  data.arms.forEach((arm, i) => {
    const label = add(byId("arms"), "label");
    arm.box = Object.assign(add(label, "input"), { type: "checkbox", checked: true, onchange: draw });
    arm.colour = label.style.color = label.style.accentColor = COLOURS[i % COLOURS.length];
    add(label, "span", ` ${arm.name}${arm.runs > 1 ? ` (${arm.runs} seeds)` : ""}`);
  });
  draw();
}

function showSample(sample) {
  const article = add(byId("list"), "article", "", sample.reasons.length ? "masked" : "");
  const facts = add(article, "div", "", "facts");
  for (const name of ["step", "group", "reward", "advantage"]) {
    if (name in sample) add(facts, "span", `${name} ${sample[name] ?? "none"}`);
  }
  if (sample.task) add(facts, "span", `task ${sample.task}`);
  add(facts, "span", `${sample.length} tokens${sample.rows ? ` in ${sample.rows} rows` : ""}${sample.truncated ? ", at the cap" : ""}`);
  if (sample.reasons.length) add(facts, "span", `masked: ${sample.reasons.join(", ")}`, "reason");
  const rows = [[sample.prompt_text, sample.response_text], ...(sample.later ?? [])];
  for (const [prompt, response] of rows) {
    add(article, "pre", prompt, "prompt");
    add(article, "pre", response, "response");
  }
  if (sample.rows > rows.length) add(article, "p", `and ${sample.rows - rows.length} more rows`, "note");
  if (sample.error) add(article, "pre", sample.error, "error");
}

function setUpSamples() {
  const [run, step, task, reason] = ["run", "step", "task", "reason"].map(byId);
  const samples = () => data.runs[run.selectedIndex].samples;
  const reasonsOf = (sample) => (sample.reasons.length ? sample.reasons : ["none"]);
  const offer = (select, values) => {
    const before = select.value;
    select.replaceChildren();
    for (const value of ["all", ...new Set(values)]) add(select, "option", value).selected = String(value) === before;
  };
  const show = (limit = PAGE_SIZE) => {
    const matching = samples().filter((sample) => ["all", String(sample.step)].includes(step.value)
      && (!task.selectedIndex || sample.task === task.value)
      && ["all", ...reasonsOf(sample)].includes(reason.value));
    byId("list").replaceChildren();
    matching.slice(0, limit).forEach(showSample);
    byId("count").textContent = `${matching.length} of the ${samples().length} samples that this page holds of the run`;
    Object.assign(byId("more"), { hidden: matching.length <= limit, onclick: () => show(limit + PAGE_SIZE) });
  };
  for (const { name } of data.runs) add(run, "option", name);
  step.onchange = task.onchange = reason.onchange = () => show();
  run.onchange = () => {
    offer(step, samples().map((sample) => sample.step));
    offer(task, samples().map((sample) => sample.task).filter(Boolean).sort());
    task.parentElement.hidden = task.length < 2;
    offer(reason, samples().flatMap(reasonsOf).sort());
    show();
  };
  run.onchange();
}

setUpSamples();
setUpCharts();
