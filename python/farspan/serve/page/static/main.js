// Runs the page: it has documents read as they arrive, and questions answered, one request at a time.

import { chat, listModels, listStored } from "./api.js";
import { giveBack, hasDraft, hideProblem, onQuestion, showButtons, showProblem } from "./composer.js";
import { Conversation } from "./conversation.js";
import { announce, byId } from "./dom.js";
import { onFiles } from "./intake.js";
import { acceptKey, askForKey, onKey } from "./key.js";
import { chosenOptions, showContext, showDocuments, showModel, showNotes, showStored } from "./panel.js";
import { hideProgress, showProgress, showWait } from "./progress.js";
import { TurnView } from "./turn.js";

const MAKE_ROOM = "Remove a document, start a new chat, or restart the server with a larger --context.";

const conversation = new Conversation();
let model = null;
let stored = []; // the entries of /v1/files
let reading = null; // { controller, done }, where `done` gives whether every document was read
let answering = null; // an AbortController

function render() {
  showDocuments(conversation, { remove, isLocked: Boolean(answering) });
  showButtons({ canAsk: !answering, canStop: Boolean(answering || reading) });
  if (!answering && !reading) hideProgress();
}

function mark(documents, from, to) {
  for (const doc of documents) if (doc.state === from) doc.state = to;
  render();
}

/** An error that is one document's goes to that document, which later requests leave out. */
function report(error, retry) {
  const doc = conversation.blame(error);
  if (doc) Object.assign(doc, { state: "refused", refusal: error.message });
  if (error.code === "context_length_exceeded") showProblem(`${error.message}\n${MAKE_ROOM}`);
  else showProblem(error.message, doc ? null : retry);
  if (error.code === "invalid_api_key") askForKey(error);
  return Boolean(doc);
}

async function connect() {
  hideProblem();
  try {
    [model] = await listModels();
    acceptKey();
    showModel(model);
    showContext(0, model);
    await refreshStored();
    if (!reading) read();
  } catch (error) {
    if (error.code === "invalid_api_key") return askForKey(error);
    byId("key-dialog").close();
    showProblem(error.message, connect);
  }
}

async function refreshStored() {
  stored = await listStored();
  showStored(stored);
  // It may have been removed, or be another key's.
  const picked = conversation.stored;
  if (picked && !answering && !stored.some((entry) => entry.id === picked.id)) remove(picked);
  render();
}

/** Yields the choice of each chunk after the prefill, which it shows. */
async function* complete(documents, fields, signal) {
  mark(documents, "unread", "reading");
  try {
    for await (const { notes, prompt_progress: progress, usage, choices } of chat(fields, signal)) {
      if (notes) showNotes(notes);
      else if (progress) showProgress(progress);
      else if (usage && model) showContext(usage.total_tokens, model);
      else if (choices.length) yield choices[0];
    }
  } finally {
    // A newer read may have taken these documents over.
    if (!reading || reading.controller.signal === signal) mark(documents, "reading", "unread");
  }
}

/** Has the server compute the prompt as far as it is known, so that the next question finds it cached. */
function read() {
  if (answering) return render(); // The end of the answer comes back here.
  reading?.controller.abort();
  reading = null;
  if (conversation.accepted.some((doc) => doc.state !== "read")) {
    const controller = new AbortController();
    reading = { controller };
    reading.done = prefill(controller.signal);
  }
  render();
}

async function prefill(signal) {
  const documents = conversation.accepted;
  let [isRead, goesOn] = [false, false];
  showWait("Opening the documents…");
  announce("Reading the documents.");
  try {
    const fields = { messages: await conversation.toRead(), max_tokens: 1 };
    signal.throwIfAborted();
    for await (const _ of complete(documents, fields, signal)) mark(documents, "reading", "read");
    announce("The documents have been read.");
    isRead = true;
  } catch (error) {
    if (!signal.aborted) goesOn = report(error, changed);
  }
  if (reading?.controller.signal === signal) {
    reading = null;
    if (goesOn) read();
    else render();
  }
  return isRead;
}

async function ask(question) {
  const { signal } = (answering = new AbortController());
  const documents = conversation.accepted;
  const turn = conversation.begin(question);
  const view = new TurnView(question);
  let [ending, sources] = ["", []];
  hideProblem();
  render();
  try {
    // A question is not asked without a document that it was meant for.
    if (!reading || (await reading.done)) {
      showWait("Waiting for the model…");
      const options = chosenOptions(model, { hasDocuments: documents.length > 0 });
      const fields = { messages: await conversation.toAnswer(), ...options };
      for await (const choice of complete(documents, fields, signal)) {
        if (!byId("progress").hidden) mark(documents, "reading", "read");
        hideProgress();
        const [reasoning, answer] = [choice.delta.reasoning_content ?? "", choice.delta.content ?? ""];
        turn.reasoning += reasoning;
        turn.answer += answer;
        view.add(reasoning, answer);
        sources = choice.sources ?? sources;
        if (choice.finish_reason === "length") ending = "The answer was cut off at the limit on its length.";
        else if (choice.finish_reason && !turn.answer) ending = "The model gave no answer.";
      }
    }
  } catch (error) {
    if (!signal.aborted) report(error, () => byId("composer").requestSubmit());
    if (turn.reasoning || turn.answer) {
      ending = signal.aborted ? "Stopped." : "The answer was cut off by an error.";
      byId("retry").hidden = true;
    }
  }
  if (turn.reasoning || turn.answer || ending) {
    view.finish(ending, sources);
    announce(`${turn.answer} ${ending}`);
  } else {
    conversation.retract();
    view.remove();
    giveBack(question);
  }
  answering = null;
  // Documents may have been added or refused meanwhile. A read that was stopped stays so.
  const now = conversation.accepted;
  if (now.length !== documents.length || now.some((doc) => !documents.includes(doc))) read();
  else render();
}

function changed() {
  hideProblem();
  read();
}

function remove(doc) {
  conversation.remove(doc);
  if (!conversation.accepted.length) showNotes([]);
  if (model) showContext(0, model);
  changed();
}

onKey(connect);
onQuestion(ask);
onFiles((files) => {
  for (const file of files) conversation.add(file, byId("encoding").value.trim());
  changed();
});
byId("stored").addEventListener("change", (event) => {
  conversation.pick(stored.find((entry) => entry.id === event.target.value));
  changed();
});
byId("stop").addEventListener("click", () => {
  reading?.controller.abort();
  answering?.abort();
});
byId("new-chat").addEventListener("click", () => {
  conversation.restart();
  TurnView.clear();
  if (model) showContext(0, model);
  changed();
  byId("question").focus();
});
// A document may have been stored from a terminal meanwhile. A failure leaves the list as it is.
addEventListener("focus", () => model && refreshStored().catch(() => {}));
addEventListener("beforeunload", (event) => {
  if (conversation.turns.length || hasDraft()) event.preventDefault();
});
connect();
