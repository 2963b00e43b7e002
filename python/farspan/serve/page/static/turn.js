// One question on the page, with its reasoning, answer and sources.

import { byId, fromTemplate } from "./dom.js";

const NEAR_END_PIXELS = 48;

/** Keeps the end of the chat in view through a change, unless the reader has scrolled away from it. */
function following(change) {
  const root = document.documentElement;
  const isAtEnd = root.scrollHeight - root.scrollTop - root.clientHeight < NEAR_END_PIXELS;
  change();
  if (isAtEnd) root.scrollTop = root.scrollHeight;
}

function placeOf({ page, line }) {
  if (page) return `page ${page}`;
  return line ? `line ${line}` : "";
}

export class TurnView {
  #root = fromTemplate("turn-template");
  #part = (selector) => this.#root.querySelector(selector);

  constructor(question) {
    this.#part(".question").textContent = question;
    this.#root.setAttribute("aria-busy", "true");
    byId("turns").append(this.#root);
    document.documentElement.scrollTop = document.documentElement.scrollHeight;
  }

  static clear() {
    byId("turns").replaceChildren();
  }

  add(reasoning, answer) {
    following(() => {
      if (reasoning) {
        this.#part(".reasoning").hidden = false;
        this.#part(".reasoning p").append(reasoning);
      }
      if (answer) this.#part(".answer").append(answer);
    });
  }

  /** `ending` says why the answer is not whole, if it is not. */
  finish(ending, sources) {
    following(() => {
      this.#root.normalize();
      this.#root.removeAttribute("aria-busy");
      Object.assign(this.#part(".ending"), { textContent: ending, hidden: !ending });
      this.#part(".sources ol").append(...sources.map((source) => this.#newSource(source)));
      this.#part(".sources").hidden = !sources.length;
    });
  }

  remove() {
    this.#root.remove();
  }

  #newSource(source) {
    const item = fromTemplate("source-template");
    item.querySelector(".name").textContent = source.file;
    item.querySelector(".place").textContent = placeOf(source);
    const button = item.querySelector("button");
    button.addEventListener("click", () => {
      const opens = button.getAttribute("aria-expanded") === "false";
      for (const other of this.#root.querySelectorAll(".sources button")) {
        other.setAttribute("aria-expanded", opens && other === button);
      }
      const passage = Object.assign(this.#part(".passage"), { textContent: source.text, hidden: !opens });
      if (opens) passage.scrollIntoView({ block: "nearest" });
    });
    return item;
  }
}
