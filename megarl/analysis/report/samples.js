// Lists the samples, with filters. A sample is a `SampleSummary` of samples.py.

const PAGE_SIZE = 40;
const ENDINGS = {
  all: () => true,
  "not truncated": (sample) => !sample.truncated,
  truncated: (sample) => sample.truncated,
  "truncated, looping": (sample) => sample.looping,
  "truncated, not looping": (sample) => sample.truncated && !sample.looping,
  "out of turns": (sample) => sample.out_of_turns,
};
const rowsOf = (sample) => [[sample.prompt_text, sample.response_text], ...sample.later];

function showSample(sample) {
  const article = addElement(byId("list"), "article", "", sample.reasons.length ? "masked" : "");
  const summary = addElement(article, "div", "", "summary");
  for (const name of ["step", "group", "difficulty", "reward", "advantage"]) {
    if (name in sample) addElement(summary, "span", `${name} ${sample[name] ?? "none"}`);
  }
  if (sample.task) addElement(summary, "span", `task ${sample.task}`);
  const ending = `${sample.truncated ? ", truncated" : ""}${sample.looping ? ", looping" : ""}`;
  addElement(summary, "span", `${sample.length} tokens${sample.rows > 1 ? ` in ${sample.rows} rows` : ""}${ending}`);
  if (sample.turns || sample.out_of_turns) {
    addElement(summary, "span", `turns ${sample.turns}${sample.out_of_turns ? ", out of turns" : ""}`);
  }
  if (sample.reasons.length) addElement(summary, "span", `masked: ${sample.reasons.join(", ")}`, "reason");
  const rows = rowsOf(sample);
  for (const [prompt, response] of rows) {
    addElement(article, "pre", prompt, "prompt");
    addElement(article, "pre", response, "response");
  }
  if (sample.rows > rows.length) addElement(article, "p", `and ${sample.rows - rows.length} more rows`, "note");
  if (sample.error) addElement(article, "pre", sample.error, "error");
}

function setUpSamples() {
  const [run, split, step, task, reason, ending, search] = ["run", "split", "step", "task", "reason", "ending", "search"].map(byId);
  const splits = () => data.runs[run.selectedIndex].samples;
  const samples = () => splits()[split.value] ?? [];
  const reasonsOf = (sample) => (sample.reasons.length ? sample.reasons : ["none"]);
  // Replaces the options of a select, and keeps the choice if it is still among them.
  const setOptions = (select, values) => {
    const before = select.value;
    select.replaceChildren();
    for (const value of values) addElement(select, "option", value).selected = String(value) === before;
  };
  // The first option of each select is "all".
  const matching = () => {
    const query = search.value.toLowerCase();
    return samples().filter((sample) => (!step.selectedIndex || String(sample.step) === step.value)
      && (!task.selectedIndex || sample.task === task.value)
      && (!reason.selectedIndex || reasonsOf(sample).includes(reason.value))
      && ENDINGS[ending.value](sample)
      && [...rowsOf(sample).flat(), sample.error].some((text) => text.toLowerCase().includes(query)));
  };
  const show = (limit = PAGE_SIZE) => {
    const found = matching();
    byId("list").replaceChildren();
    found.slice(0, limit).forEach(showSample);
    byId("count").textContent = `${found.length} of the ${samples().length} samples in this page. The rollout files may hold more.`;
    Object.assign(byId("more"), { hidden: found.length <= limit, onclick: () => show(limit + PAGE_SIZE) });
  };
  for (const { name } of data.runs) addElement(run, "option", name);
  setOptions(ending, Object.keys(ENDINGS));
  step.onchange = task.onchange = reason.onchange = ending.onchange = search.oninput = () => show();
  byId("filters").onsubmit = (event) => event.preventDefault();
  byId("save").onclick = () => download("samples.jsonl", matching().map((sample) => `${JSON.stringify(sample)}\n`).join(""));
  split.onchange = () => {
    setOptions(step, ["all", ...new Set(samples().map((sample) => sample.step))]);
    setOptions(task, ["all", ...new Set(samples().map((sample) => sample.task).filter(Boolean).sort())]);
    task.parentElement.hidden = task.length < 2;
    setOptions(reason, ["all", ...new Set(samples().flatMap(reasonsOf).sort())]);
    show();
  };
  run.onchange = () => {
    setOptions(split, Object.keys(splits()));
    split.parentElement.hidden = !("validation" in splits());
    split.onchange();
  };
  run.onchange();
}

setUpSamples();
