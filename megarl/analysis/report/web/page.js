// What the page's scripts share. page.py joins them into one, and supplies the data.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

// All text enters the page here, as text and never as HTML, because a model wrote some of it.
function addElement(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function addButton(parent, text, onclick, className = "") {
  return Object.assign(addElement(parent, "button", text, className), { type: "button", onclick });
}

const escapePattern = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

// On the screen, an arm goes by its short label. Downloads and tooltips have its whole name.
const ARM_NAMES = new RegExp(data.arms.map(({ name }) => escapePattern(name)).sort((a, b) => b.length - a.length).join("|"), "g");
const withLabels = (text) => text.replace(ARM_NAMES, (name) => data.arms.find((arm) => arm.name === name).label);

const formatCount = (count) => count.toLocaleString("en-US");
const counted = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
const fileName = (name) => name.replace(/[^\p{L}\p{N}@]+/gu, "-");

function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/plain" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

