// Draws one sample, from a card of sample_cards.py. Long texts and episodes are folded, and open on a click.

const START_CHARACTERS = 300;
const END_CHARACTERS = 500; // a response's answer is at its end
const MATCH_CONTEXT_CHARACTERS = 150;
const MIN_FOLDED_CHARACTERS = 300;
const PARTS_AT_EACH_END = 4;
const ROLE_LABELS = {
  prompt: "prompt",
  model: "model",
  observation: "observation, not written by the model",
  unmarked: "model and observations together: without the tokenizer or the messages, they cannot be told apart",
};

function addMarkedText(parent, text, query) {
  // Splitting at a pattern with one group puts the matches at the odd places.
  (query ? text.split(query) : [text]).forEach((piece, i) => (i % 2 ? addElement(parent, "mark", piece) : parent.append(piece)));
}

// Shows the text's start, its end, and the surroundings of the first match.
function addFoldedText(parent, text, query) {
  const match = query?.exec(text);
  const shown = [[0, START_CHARACTERS], [text.length - END_CHARACTERS, text.length]];
  if (match) shown.push([match.index - MATCH_CONTEXT_CHARACTERS, match.index + match[0].length + MATCH_CONTEXT_CHARACTERS]);
  const unfold = () => {
    parent.replaceChildren();
    addMarkedText(parent, text, query);
  };
  let from = 0;
  let to = 0;
  for (const [start, end] of shown.sort((a, b) => a[0] - b[0])) {
    if (start - to >= MIN_FOLDED_CHARACTERS) {
      addMarkedText(parent, text.slice(from, to).toWellFormed(), query);
      addButton(parent, `⋯ show ${formatCount(start - to)} more characters`, unfold, "link gap");
      from = start;
    }
    to = Math.max(to, end);
  }
  addMarkedText(parent, text.slice(from).toWellFormed(), query);
}

function addParts(parent, card, query, isWhole = false) {
  const isFolded = (part, i) => !isWhole && card.parts.length > 3 * PARTS_AT_EACH_END && !query?.test(part.text)
    && i >= PARTS_AT_EACH_END && i < card.parts.length - PARTS_AT_EACH_END;
  const folded = card.parts.map(isFolded);
  parent.replaceChildren();
  let row = 0;
  card.parts.forEach((part, i) => {
    if (part.role === "prompt") row += 1;
    if (folded[i]) {
      const label = `⋯ show ${counted(folded.indexOf(false, i) - i, "more part")}`;
      if (!folded[i - 1]) addButton(parent, label, () => addParts(parent, card, query, true), "link gap");
      return;
    }
    let label = ROLE_LABELS[part.role];
    if (part.role === "prompt" && card.rows > 1) label += ` of row ${row} of ${card.rows}`;
    if (part.shared_lines) label += `, after ${counted(part.shared_lines, "line")} as in the row before`;
    const block = addElement(parent, "div", "", `part ${part.role}`);
    addElement(block, "p", label, "note");
    for (const url of part.images ?? []) {
      if (url) Object.assign(addElement(block, "img"), { src: url, alt: "an image that the model saw" });
      else addElement(block, "p", "an image whose file cannot be read", "note");
    }
    addFoldedText(addElement(block, "pre"), part.text, query);
  });
}

// The names and values that say why the sample got its reward.
function factsOf(card) {
  const rounded = (value) => String(Number(value.toPrecision(4)));
  return [
    ["reward", card.reward === null ? "none" : rounded(card.reward)],
    ["advantage", card.advantage === null ? "" : rounded(card.advantage)],
    ["components", Object.entries(card.components).map(([name, value]) => `${name} ${rounded(value)}`).join("\n")],
    ["ground truth", card.ground_truth],
    ...Object.entries(card.info),
    ["error", card.error],
  ].filter(([, value]) => value);
}

function addCard(parent, card, kind, query) {
  const article = addElement(parent, "article", "", "card");
  const header = addElement(article, "header");
  addElement(header, "strong", `step ${card.step}, group ${card.group}`);
  if (kind.outcome) addElement(header, "span", kind.outcome, `badge ${kind.outcome === "right" ? "good" : ""}`);
  if (kind.ending !== "finished") addElement(header, "span", kind.ending, "badge");
  if (kind.reasons.length) addElement(header, "span", `masked: ${kind.reasons.join(", ")}`, "badge bad reason");
  const sampled = card.sampled_tokens < card.length ? `, ${formatCount(card.sampled_tokens)} of them the model's` : "";
  const notes = [
    kind.task && `task ${kind.task}`, card.difficulty !== null && `difficulty ${card.difficulty}`,
    card.turns && counted(card.turns, "turn"), counted(card.length, "token") + sampled,
  ];
  for (const note of notes.filter(Boolean)) addElement(header, "span", note, "note");
  addParts(addElement(article, "div"), card, query);
  const facts = addElement(article, "dl");
  for (const [name, value] of factsOf(card)) {
    addElement(facts, "dt", name);
    addMarkedText(addElement(facts, "dd"), value, query);
  }
}

