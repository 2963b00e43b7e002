// The API key, and the dialog that asks for it. The key lasts as long as the tab.

import { byId } from "./dom.js";

const NAME = `farspan key ${location.pathname}`;

// Where a browser blocks storage, the key lasts until a reload.
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

let key = withStorage((storage) => storage.getItem(NAME));

/** `Authorization` is left to a proxy's own login. A header's characters are bytes, here those of UTF-8. */
export const keyHeaders = () =>
  key ? { "x-api-key": String.fromCharCode(...new TextEncoder().encode(key)) } : {};

/** A refusal is shown only if it was of a key that the user gave. */
export function askForKey(refusal) {
  byId("key-problem").textContent = key && refusal ? refusal.message : "";
  byId("change-key").hidden = false;
  if (!byId("key-dialog").open) byId("key-dialog").showModal();
  byId("key").select();
}

export function acceptKey() {
  byId("change-key").hidden = !key;
  byId("key").value = "";
  byId("key-dialog").close();
}

export function onKey(tryKey) {
  byId("change-key").addEventListener("click", () => askForKey());
  byId("key-form").addEventListener("submit", (event) => {
    event.preventDefault();
    key = byId("key").value.trim();
    withStorage((storage) => storage.setItem(NAME, key));
    tryKey();
  });
}
