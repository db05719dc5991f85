"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

// All text enters the page here, as text.
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function addButton(parent, text, onclick) {
  return Object.assign(add(parent, "button", text), { type: "button", onclick });
}

const fileName = (name) => name.replace(/[^\p{L}\p{N}@]+/gu, "-");

function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/plain" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}
