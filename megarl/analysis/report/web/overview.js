// Draws the answers and the table of runs, from the `Overview` of overview.py.

const formatScore = (value) => (Math.abs(value) < 100 ? value.toFixed(3) : formatCount(Math.round(value)));
const signed = (value) => `${value < 0 ? "−" : "+"}${formatScore(Math.abs(value))}`;

function addProgress(cell, progress) {
  if (!progress) return cell.append("–");
  for (const score of [progress.first, progress.best]) if (score !== null) cell.append(`${formatScore(score)} → `);
  const arrow = progress.tone === "neutral" ? "" : progress.last > (progress.best ?? progress.first) ? " ▲" : " ▼";
  return addElement(cell, "strong", formatScore(progress.last) + arrow, progress.tone);
}

function addDifference(cell, row) {
  if (!row.difference) return addElement(cell, "span", row.name === data.overview.baseline ? "baseline" : "–", "note");
  const { value, low, high } = row.difference;
  addElement(cell, "strong", signed(value), row.difference_tone);
  return low !== null && addElement(cell, "span", ` [${signed(low)}, ${signed(high)}]`, "note");
}

function addMasked(cell, row) {
  addElement(cell, "strong", `${(row.samples ? (100 * row.masked) / row.samples : 0).toFixed(1)}%`);
  addElement(cell, "span", ` ${formatCount(row.masked)} of ${formatCount(row.samples)}`, "note");
}

// Each reason leads to its samples. For an arm, those are of the first seed that has any.
function addReasons(cell, row) {
  for (const [reason, count] of Object.entries(row.reasons)) {
    const seed = row.runs.find((run) => reason in run.reasons);
    const run = seed?.name ?? data.arms.find((arm) => arm.name === row.name)?.runs[0] ?? row.name;
    const show = () => {
      showSamples({ run, reason });
      rememberFilters();
      byId("samples").scrollIntoView();
    };
    addButton(cell, `${reason} ${formatCount(count)}`, show, "badge bad").title = "Read these samples";
  }
  if (!row.masked) cell.append("–");
}

function setUpTable({ rows, training_score: training, validation_score: validation }) {
  const columns = [
    ["steps", (cell, row) => cell.append(formatCount(row.steps))],
    training && [training, (cell, row) => addProgress(cell, row.training)],
    validation && [validation, (cell, row) => addProgress(cell, row.validation)],
    rows.some((row) => row.difference) && ["minus the baseline", addDifference],
    ["masked", addMasked],
    ["reasons", addReasons],
  ].filter(Boolean);
  const [head, body] = byId("runs").querySelector("table").children;
  const headings = addElement(head, "tr");
  for (const name of [rows.length > 1 ? "arm" : "run", ...columns.map(([label]) => label)]) addElement(headings, "th", name);
  const addRow = (row, className) => {
    const line = addElement(body, "tr", "", className);
    Object.assign(addElement(line, "th", withLabels(row.name)), { scope: "row", title: row.name });
    for (const [label, fill] of columns) {
      const cell = addElement(line, "td");
      cell.dataset.label = label;
      fill(addElement(cell, "span"), row);
    }
    return line;
  };
  rows.forEach((row, i) => {
    const name = addRow(row, "").firstChild;
    name.prepend(Object.assign(addElement(name, "i", "", "swatch"), { style: `background: ${data.arms[i].colour}` }));
    const seeds = row.runs.map((run) => Object.assign(addRow(run, "seed"), { hidden: true }));
    if (!seeds.length) return;
    const toggle = addButton(name, `${seeds.length} seeds`, () => {
      for (const seed of seeds) seed.hidden = !seed.hidden;
      toggle.ariaExpanded = !seeds[0].hidden;
    }, "link");
    Object.assign(toggle, { ariaLabel: `${seeds.length} seeds of ${row.name}`, ariaExpanded: false });
  });
}

function setUpOverview() {
  document.title = `${data.arms[0].name}${data.arms.length > 1 ? ` and ${data.arms.length - 1} more` : ""} · megarl report`;
  if (!data.sections.length) return byId("overview").replaceChildren("No step has finished yet.");
  for (const { question, headline, tone, details } of data.overview.answers) {
    const card = addElement(byId("answers"), "div", "", "card");
    addElement(card, "h2", question);
    addElement(card, "strong", withLabels(headline), tone);
    for (const line of details) addElement(card, "p", withLabels(line));
  }
  for (const change of data.changes) addElement(byId("changes"), "li", withLabels(change));
  return setUpTable(data.overview);
}

setUpOverview();
