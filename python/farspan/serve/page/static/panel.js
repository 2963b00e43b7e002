// The side panel: the model, the documents, the stored ones and the options.

import { byId, count, fromTemplate } from "./dom.js";

const SOURCES = 3;
const STATES = { unread: "Not read yet", reading: "Reading…", read: "Ready" };

const rows = new WeakMap(); // by document; a row that is kept keeps the focus

export function showModel(model) {
  byId("model").textContent = model.id;
}

export function showContext(tokens, model) {
  const length = `${count(model.max_model_len)} tokens`;
  byId("context").textContent = tokens ? `Context: ${count(tokens)} of ${length}` : `Context: ${length}`;
}

export function showNotes(notes) {
  const text = notes.join("\n");
  // A screen reader would say them again.
  if (byId("notes").textContent !== text) byId("notes").textContent = text;
}

function newRow(doc, remove) {
  const row = fromTemplate("document-template");
  row.querySelector(".name").textContent = doc.name;
  const button = row.querySelector(".remove");
  button.setAttribute("aria-label", `Remove ${doc.name}`);
  button.addEventListener("click", () => {
    remove(doc);
    byId("choose").focus();
  });
  rows.set(doc, row);
  return row;
}

/** While an answer is on its way, what it rests on stays as it is. */
export function showDocuments({ documents, stored }, { remove, isLocked }) {
  const list = byId("documents");
  const wanted = documents.map((doc) => rows.get(doc) ?? newRow(doc, remove));
  for (const row of [...list.children]) if (!wanted.includes(row)) row.remove();
  for (const [index, doc] of documents.entries()) {
    const row = wanted[index];
    if (list.children[index] !== row) list.insertBefore(row, list.children[index] ?? null);
    row.dataset.state = doc.state;
    row.querySelector(".state").textContent = STATES[doc.state] ?? doc.refusal;
    row.querySelector(".remove").disabled = isLocked;
  }
  byId("stored-remark").textContent = stored?.remark ?? "";
  byId("stored").value = stored?.id ?? "";
  byId("stored").disabled = byId("new-chat").disabled = isLocked;
}

export function showStored(files) {
  const select = byId("stored");
  const options = files.map((file) => new Option(`${file.id} (${count(file.tokens)} tokens)`, file.id));
  options.unshift(new Option("None", ""));
  byId("stored-section").hidden = !files.length;
  // New options would close a list that is open.
  const isSame = options.length === select.length && options.every((one, i) => one.isEqualNode(select[i]));
  if (!isSame) select.replaceChildren(...options);
}

/** The request's fields that the options give. As on the command line, a model samples only if it says so. */
export function chosenOptions(model, { hasDocuments }) {
  const temperature = byId("temperature").valueAsNumber;
  const byDefault = model?.do_sample ? undefined : 0;
  return {
    sources: hasDocuments && byId("with-sources").checked ? SOURCES : undefined,
    temperature: Number.isNaN(temperature) ? byDefault : temperature,
  };
}
