// The server's public API. URLs are relative, so that the page works under any path prefix.

import { keyHeaders } from "./key.js";

/** An error in the server's own words. */
export class Refusal extends Error {
  constructor({ message, code, param }) {
    super(message);
    Object.assign(this, { code, param });
  }
}

async function request(path, { headers, ...options } = {}) {
  let response;
  try {
    // A redirect would take the key and the documents along.
    response = await fetch(path, { ...options, headers: { ...headers, ...keyHeaders() }, redirect: "error" });
  } catch (error) {
    throw options.signal?.aborted ? error : new Error("The server cannot be reached.");
  }
  if (response.ok) return response;
  // A proxy's own errors are not JSON.
  const body = await response.json().catch(() => null);
  const status = `The server answered ${response.status} ${response.statusText}`.trim();
  throw new Refusal(body?.error?.message ? body.error : { message: `${status}.` });
}

const list = async (path) => (await (await request(path, { cache: "no-store" })).json()).data;

export const listModels = () => list("v1/models");

export const listStored = () => list("v1/files");

/**
 * Yields `{ notes }`, which say what was left out of the files, and then the chunks of a chat completion.
 * It throws unless the stream reaches its end.
 */
export async function* chat(fields, signal) {
  const body = { ...fields, stream: true, stream_options: { include_usage: true }, return_progress: true };
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
    signal,
  });
  yield { notes: JSON.parse(response.headers.get("Farspan-Notes") ?? "[]") };
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done) throw new Error("The connection to the server was lost.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: "))) {
      const data = line.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Refusal(chunk.error);
      yield chunk;
    }
  }
}
