// What the views share. Text reaches the page only as text nodes and attribute values.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export const count = (number) => number.toLocaleString("en");

/** Has a screen reader say the text. */
export function announce(text) {
  byId("announcement").textContent = text;
}
