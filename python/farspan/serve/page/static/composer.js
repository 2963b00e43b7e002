// The box for questions, its buttons, and the problem that is shown above it.

import { byId } from "./dom.js";

const box = byId("question");

function setDraft(text) {
  box.value = text;
  fit();
}

function fit() {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

export const hasDraft = () => box.value.trim() !== "";

/** Returns a question that got no answer to the box, before whatever has been typed since. */
export function giveBack(question) {
  setDraft(hasDraft() ? `${question}\n\n${box.value}` : question);
}

export function onQuestion(ask) {
  box.addEventListener("input", fit);
  box.addEventListener("keydown", (event) => {
    // An Enter that ends a word in an input method has the code 229.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    box.form.requestSubmit();
  });
  box.form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!hasDraft() || byId("send").hidden) return;
    const question = box.value.trim();
    setDraft("");
    ask(question);
  });
}

/** A question may be asked while documents are read, but not while another is answered. */
export function showButtons({ canAsk, canStop }) {
  const focused = document.activeElement;
  byId("send").hidden = !canAsk;
  byId("stop").hidden = !canStop;
  if (focused.hidden) box.focus();
}

export function showProblem(text, retry) {
  byId("problem").hidden = false;
  byId("problem-text").textContent = text;
  Object.assign(byId("retry"), { hidden: !retry, onclick: retry });
}

export function hideProblem() {
  if (document.activeElement === byId("retry")) box.focus();
  byId("problem").hidden = true;
  byId("problem-text").textContent = "";
}
