// The documents and turns of a chat, and the messages that they make. Nothing here touches the page.

const MAX_FILE_MIB = 256; // A browser's strings hold about 512 MiB, and base64 adds a third.

/** A document that cannot be sent, and why. */
export class Unreadable extends Error {
  constructor(doc, reason) {
    super(`${doc.name} ${reason}`);
    this.doc = doc;
  }
}

/**
 * A document has a `name`, a `state` ("unread", "reading", "read" or "refused"), and either a `file` or the
 * `id`, `system` message and `remark` of a stored one. A file's `turn` is the one that it was first sent with.
 * A turn has a `question`, and the `reasoning` and `answer` so far.
 */
export class Conversation {
  stored = null;
  files = [];
  turns = [];

  get documents() {
    return this.stored ? [this.stored, ...this.files] : this.files;
  }

  /** The documents that requests hold. */
  get accepted() {
    return this.documents.filter((doc) => doc.state !== "refused");
  }

  /** A file that is already there is not added twice. `encoding` may be empty. */
  add(file, encoding) {
    const isSame = (doc) => ["name", "size", "lastModified"].every((key) => doc.file[key] === file[key]);
    this.files = this.files.filter((doc) => !(doc.state === "refused" && doc.name === file.name));
    if (this.files.some(isSame)) return;
    this.files.push({ name: file.name, state: "unread", file, encoding, turn: null });
  }

  /** Takes an entry of /v1/files, or nothing. */
  pick(entry) {
    const { id, system, status_details: remark } = entry ?? {};
    this.stored = entry ? { name: id, state: "unread", id, system, remark } : null;
    this.#unreadFrom(0);
  }

  remove(doc) {
    if (doc.state !== "refused") this.#unreadFrom(this.documents.indexOf(doc));
    if (doc === this.stored) this.stored = null;
    this.files = this.files.filter((one) => one !== doc);
  }

  /** The server's cache holds prefixes, so a change outdates all that follows it. */
  #unreadFrom(index) {
    for (const doc of this.documents.slice(index)) if (doc.state !== "refused") doc.state = "unread";
  }

  /** The document that an error is about, if any. The server gives the place of a part that it refuses. */
  blame(error) {
    const [, message, part] = /^messages\[(\d+)\]\.content\[(\d+)\]/.exec(error.param) ?? [];
    return part ? this.#documentsOf(this.turns[Math.floor(message / 2)] ?? null)[part] : error.doc;
  }

  begin(question) {
    const turn = { question, reasoning: "", answer: "" };
    this.turns.push(turn);
    for (const doc of this.files) doc.turn ??= turn;
    return turn;
  }

  /** Takes back the last turn. Its files wait for the next. */
  retract() {
    const turn = this.turns.pop();
    for (const doc of this.files) if (doc.turn === turn) doc.turn = null;
  }

  /** Forgets the turns, and keeps the documents. */
  restart() {
    const moved = this.documents.findIndex((doc) => doc.file && doc.turn !== this.turns[0]);
    if (this.turns.length && moved >= 0) this.#unreadFrom(moved);
    while (this.turns.length) this.retract();
  }

  /** The messages that ask the last turn's question. */
  async toAnswer() {
    return (await this.#messages(this.turns)).slice(0, -1);
  }

  /** The messages that the next question's will begin with. */
  async toRead() {
    const messages = (await this.#messages([...this.turns, null])).slice(0, -1);
    // If the only new document is a stored one, the last turn has none.
    return messages.at(-1).content.length ? messages : messages.slice(0, -2);
  }

  /** The next turn is null. A stored document goes first of all, as when it was stored. */
  #documentsOf(turn) {
    return this.accepted.filter((doc) => (doc.file ? doc.turn : (this.turns[0] ?? null)) === turn);
  }

  async #messages(turns) {
    const system = this.stored?.state === "refused" ? null : this.stored?.system;
    const messages = typeof system === "string" ? [{ role: "system", content: system }] : [];
    for (const [turn, documents] of turns.map((one) => [one, this.#documentsOf(one)])) {
      const content = [];
      for (const doc of documents) content.push({ type: "file", file: await fileOf(doc) });
      if (turn) content.push({ type: "text", text: turn.question });
      const reply = { role: "assistant", content: turn?.answer, reasoning_content: turn?.reasoning || undefined };
      messages.push({ role: "user", content }, reply);
    }
    return messages;
  }
}

/** A file is loaded once, so that the chat goes on if it is then changed or moved. */
async function fileOf(doc) {
  if (!doc.file) return { file_id: doc.id };
  if (doc.file.size > MAX_FILE_MIB * 2 ** 20) {
    throw new Unreadable(doc, `is over ${MAX_FILE_MIB} MiB, which is the most that this page sends.`);
  }
  doc.data ??= await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Unreadable(doc, "cannot be opened. If it is a folder, add the files in it."));
    reader.readAsDataURL(doc.file);
  });
  const charset = doc.encoding && `;charset=${encodeURIComponent(doc.encoding)}`;
  return { filename: doc.name, file_data: doc.data.replace(";base64,", `${charset};base64,`) };
}
