// Filters and lists the samples. A split has the true count of each kind at each step, and the cards that the page holds.

const PAGE_SIZE = 20;
const FILTERS = ["run", "split", "step", "task", "outcome", "reason", "ending", "search"];
// For each filter, the values under which a kind is found.
const VALUES_OF_KIND = {
  task: (kind) => [kind.task],
  outcome: (kind) => [kind.outcome],
  reason: (kind) => (kind.reasons.length ? ["any", ...kind.reasons] : ["not masked"]),
  ending: (kind) => (kind.ending.startsWith("truncated") ? ["truncated", kind.ending] : [kind.ending]),
};

// Fills a select with `[value, label]` pairs, and returns the wanted value, or else the first.
function setOptions(id, options, wanted) {
  const select = byId(id);
  select.replaceChildren(...options.map(([value, label]) => new Option(label ?? value, value, false, value === wanted)));
  select.parentElement.hidden = options.length < 2;
  return select.value;
}

// Sets the controls as near to `wanted` as the run allows. An empty value means all.
function setControls(wanted) {
  const run = setOptions("run", data.runs.map(({ name }) => [name, withLabels(name)]), wanted.run);
  const { splits } = data.runs.find(({ name }) => name === run);
  const split = splits[setOptions("split", Object.keys(splits).map((name) => [name]), wanted.split)] ?? { kinds: [], cards: [] };
  const shownSteps = new Set(split.cards.map((card) => String(card.step)));
  const steps = [...new Set(split.kinds.flatMap((kind) => Object.keys(kind.counts)))].sort((a, b) => b - a);
  steps.sort((a, b) => shownSteps.has(b) - shownSteps.has(a));
  setOptions("step", [["", "all"], ...steps.map((step) => [step, shownSteps.has(step) ? step : `${step} (counts only)`])], wanted.step);
  for (const [id, valuesOf] of Object.entries(VALUES_OF_KIND)) {
    // A choice that this run lacks stays, and finds nothing: falling back to all would look like matches.
    const values = [...new Set([...split.kinds.flatMap(valuesOf), wanted[id]])].filter(Boolean).sort();
    setOptions(id, [["", "all"], ...values.map((value) => [value])], wanted[id]);
  }
  if (byId("search").value !== (wanted.search ?? "")) byId("search").value = wanted.search ?? "";
  return split;
}

const readControls = () => Object.fromEntries(FILTERS.map((id) => [id, byId(id).value]));
const countOf = (kinds, step) => kinds.flatMap(({ counts }) => (step ? [counts[step] ?? 0] : Object.values(counts)))
  .reduce((sum, count) => sum + count, 0);

function describeCounts({ stored, matching, held, found, isSearch }) {
  if (!stored) return "This run has no stored samples.";
  const total = `${matching < stored ? `${formatCount(matching)} of ` : ""}${counted(stored, "stored sample")}.`;
  if (isSearch) {
    const unseen = held < matching ? ` It could not see the other ${formatCount(matching - held)}, which are only in the rollout files.` : "";
    return `${total} The search found ${formatCount(found)} among the ${formatCount(held)} in this page.${unseen}`;
  }
  return held < matching ? `${total} This page holds ${formatCount(held)} of them, whole.` : total;
}

// A card as a line of JSON, with the lines that a prompt shares with the row before put back.
function lineOf({ kind: _, ...card }, { counts: __, ...kind }) {
  let lines = [];
  const parts = card.parts.map(({ role, text, shared_lines: shared }) => {
    if (role !== "prompt") return { role, text };
    lines = [...lines.slice(0, shared), ...text.split("\n")];
    return { role, text: lines.join("\n") };
  });
  return `${JSON.stringify({ ...kind, ...card, parts })}\n`;
}

// The controls and the list are both set from `wanted`, so they always agree.
function showSamples(wanted) {
  const { kinds, cards } = setControls(wanted);
  const chosen = readControls();
  const isChosen = (kind) => Object.entries(VALUES_OF_KIND).every(([id, valuesOf]) => !chosen[id] || valuesOf(kind).includes(chosen[id]));
  const query = chosen.search ? new RegExp(`(${escapePattern(chosen.search)})`, "i") : null;
  const textsOf = (card) => [...card.parts.map((part) => part.text), card.ground_truth, ...Object.values(card.info), card.error];
  const held = cards.filter((card) => isChosen(kinds[card.kind]) && (!chosen.step || String(card.step) === chosen.step));
  const found = query ? held.filter((card) => textsOf(card).some((text) => query.test(text))) : held;
  byId("count").textContent = describeCounts({
    stored: countOf(kinds), matching: countOf(kinds.filter(isChosen), chosen.step),
    held: held.length, found: found.length, isSearch: Boolean(query),
  });
  const list = byId("list");
  const showMore = () => {
    const start = list.childElementCount;
    for (const card of found.slice(start, start + PAGE_SIZE)) addCard(list, card, kinds[card.kind], query);
    byId("more").hidden = list.childElementCount === found.length;
  };
  list.replaceChildren();
  showMore();
  byId("more").onclick = showMore;
  byId("save").onclick = () => download("samples.jsonl", found.map((card) => lineOf(card, kinds[card.kind])).join(""));
}

// The filters are kept in the browser's history, so that Back and a reload find them again.
const rememberFilters = () => history.replaceState(readControls(), "");

function setUpSamples() {
  byId("filters").onsubmit = (event) => event.preventDefault();
  byId("filters").oninput = () => {
    showSamples(readControls());
    rememberFilters();
  };
  addEventListener("hashchange", rememberFilters);
  showSamples(history.state ?? {});
}

setUpSamples();

