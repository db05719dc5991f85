// What charts.js and samples.js share. page.py joins the three into one script, and supplies the data.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

// All text enters the page here, as text and never as HTML, because a model wrote some of it.
function addElement(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function addButton(parent, text, onclick) {
  return Object.assign(addElement(parent, "button", text), { type: "button", onclick });
}

const fileName = (name) => name.replace(/[^\p{L}\p{N}@]+/gu, "-");

function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/plain" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}
