// The bar that shows a prefill, with its time left.

import { byId, count } from "./dom.js";

let deadline = null; // on the clock of performance.now()
let ticker = null;

function inWords(milliseconds) {
  const seconds = Math.round(milliseconds / 1000);
  const minutes = Math.round(seconds / 60);
  if (seconds < 1) return "almost done";
  if (seconds < 90) return `about ${seconds} s left`;
  if (minutes < 90) return `about ${minutes} min left`;
  return `about ${Math.floor(minutes / 60)} h ${minutes % 60} min left`;
}

// A step may take many seconds, so the time counts down between reports.
function tick() {
  byId("time-left").textContent = deadline === null ? "" : inWords(deadline - performance.now());
}

function show(text, left) {
  deadline = typeof left === "number" ? performance.now() + left : null;
  ticker ??= setInterval(tick, 1000);
  byId("progress-text").textContent = text;
  byId("progress").hidden = false;
  tick();
}

/** Shows a wait of unknown length. */
export function showWait(text) {
  byId("progress-bar").removeAttribute("value");
  show(text, null);
}

/** Takes a chunk's `prompt_progress`, whose `processed` includes the cached tokens. */
export function showProgress({ processed, total, time_left_ms: left }) {
  byId("progress-bar").value = processed / total;
  show(`Reading: ${count(processed)} of ${count(total)} tokens`, left);
}

export function hideProgress() {
  clearInterval(ticker);
  ticker = null;
  byId("progress").hidden = true;
}
