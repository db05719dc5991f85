const PAGE_SIZE = 40;
const ENDINGS = {
  all: () => true,
  "by itself": (sample) => !sample.truncated,
  "at the cap": (sample) => sample.truncated,
  "at the cap, looping": (sample) => sample.looping,
  "at the cap, not looping": (sample) => sample.truncated && !sample.looping,
};
const rowsOf = (sample) => [[sample.prompt_text, sample.response_text], ...sample.later];

function showSample(sample) {
  const article = add(byId("list"), "article", "", sample.reasons.length ? "masked" : "");
  const facts = add(article, "div", "", "facts");
  for (const name of ["step", "group", "difficulty", "reward", "advantage"]) {
    if (name in sample) add(facts, "span", `${name} ${sample[name] ?? "none"}`);
  }
  if (sample.task) add(facts, "span", `task ${sample.task}`);
  const ending = `${sample.truncated ? ", at the cap" : ""}${sample.looping ? ", looping" : ""}`;
  add(facts, "span", `${sample.length} tokens${sample.rows > 1 ? ` in ${sample.rows} rows` : ""}${ending}`);
  if (sample.reasons.length) add(facts, "span", `masked: ${sample.reasons.join(", ")}`, "reason");
  const rows = rowsOf(sample);
  for (const [prompt, response] of rows) {
    add(article, "pre", prompt, "prompt");
    add(article, "pre", response, "response");
  }
  if (sample.rows > rows.length) add(article, "p", `and ${sample.rows - rows.length} more rows`, "note");
  if (sample.error) add(article, "pre", sample.error, "error");
}

function setUpSamples() {
  const [run, split, step, task, reason, ending, search] = ["run", "split", "step", "task", "reason", "ending", "search"].map(byId);
  const splits = () => data.runs[run.selectedIndex].samples;
  const samples = () => splits()[split.value] ?? [];
  const reasonsOf = (sample) => (sample.reasons.length ? sample.reasons : ["none"]);
  const offer = (select, values) => {
    const before = select.value;
    select.replaceChildren();
    for (const value of values) add(select, "option", value).selected = String(value) === before;
  };
  const matching = () => {
    const words = search.value.toLowerCase();
    return samples().filter((sample) => (!step.selectedIndex || String(sample.step) === step.value)
      && (!task.selectedIndex || sample.task === task.value)
      && (!reason.selectedIndex || reasonsOf(sample).includes(reason.value))
      && ENDINGS[ending.value](sample)
      && [...rowsOf(sample).flat(), sample.error].some((text) => text.toLowerCase().includes(words)));
  };
  const show = (limit = PAGE_SIZE) => {
    const found = matching();
    byId("list").replaceChildren();
    found.slice(0, limit).forEach(showSample);
    byId("count").textContent = `${found.length} of the ${samples().length} samples that this page holds`;
    Object.assign(byId("more"), { hidden: found.length <= limit, onclick: () => show(limit + PAGE_SIZE) });
  };
  for (const { name } of data.runs) add(run, "option", name);
  offer(ending, Object.keys(ENDINGS));
  step.onchange = task.onchange = reason.onchange = ending.onchange = search.oninput = () => show();
  byId("filters").onsubmit = (event) => event.preventDefault();
  byId("save").onclick = () => download("samples.jsonl", matching().map((sample) => `${JSON.stringify(sample)}\n`).join(""));
  split.onchange = () => {
    offer(step, ["all", ...new Set(samples().map((sample) => sample.step))]);
    offer(task, ["all", ...new Set(samples().map((sample) => sample.task).filter(Boolean).sort())]);
    task.parentElement.hidden = task.length < 2;
    offer(reason, ["all", ...new Set(samples().flatMap(reasonsOf).sort())]);
    show();
  };
  run.onchange = () => {
    offer(split, Object.keys(splits()));
    split.parentElement.hidden = !("validation" in splits());
    split.onchange();
  };
  run.onchange();
}

setUpSamples();
