// One conversation: the versions of its messages, the reply that is arriving, and when they are saved.

import { alertUser, clearAlert } from "../alerts.js";
import { streamChat } from "../api.js";
import { models } from "../models.js";
import { preferences } from "../preferences.js";
import { Draft } from "./draft.js";
import { newId } from "./ids.js";
import { sendOnLeaving } from "./outbox.js";
import { Reply, requestFor } from "./reply.js";
import { ServerCopy } from "./server-copy.js";
import { Tree } from "./tree.js";

const TITLE_LENGTH = 200;
const STILL_SHOWN = "The earlier version is shown again.";
const GIVEN_BACK = "What you wrote is back in the box below.";

const explain = ({ message }, outcome) => `${message.replace(/\.$/, "")}. ${outcome}`.trim();
/** The server would refuse these messages again, and so any that follow them. */
const isRefusal = (error) => [400, 413, 422].includes(error?.status);

export class Chat {
  title = "";
  updatedAt = 0;
  tree = new Tree();
  reply = null; // while one arrives
  failure = null; // of the last attempt: its `text`, and the `question` if that is worth asking again
  saved = Promise.resolve(); // once the saves so far have ended
  #current = ""; // the id of the last message of the version in use, which an attempt replaces only when it succeeds
  #model = "";
  #draft = null;
  #numChanges = 0;
  #library;
  #localAddress = newId("unsaved");
  #copy;

  constructor(library, id = null) {
    this.#library = library;
    this.#copy = new ServerCopy(id);
  }

  /** There is none until the first save is sent. */
  get id() {
    return this.#copy.id;
  }

  get address() {
    return this.id ?? this.#localAddress;
  }

  get isBlank() {
    return !this.id && this.tree.isEmpty;
  }

  /** The server has all of it, so this tab's copy may be replaced or dropped. */
  get isSettled() {
    return this.#copy.exists && !this.reply && this.#copy.has(this.#state);
  }

  /** The version that is shown. */
  get messages() {
    const arriving = this.reply?.message;
    return arriving ? [...this.tree.pathTo(arriving.parent), arriving] : this.tree.pathTo(this.#current);
  }

  get model() {
    return models.resolve(this.#model || preferences.model);
  }

  get draft() {
    return (this.#draft ??= new Draft(this.id ?? "new"));
  }

  get #state() {
    return { title: this.title, messages: this.tree.all, current: this.#current, model: this.#model };
  }

  answersTo(address) {
    return address === this.id || address === this.#localAddress;
  }

  draftOfEdit(message) {
    return new Draft(this.id && `${this.id} ${message.id}`);
  }

  /** Takes the server's copy, unless that would lose something. */
  async load() {
    if (!this.isSettled) return;
    const numChanges = this.#numChanges;
    const state = await this.#library.read(`conversations/${this.id}/tree`);
    if (numChanges !== this.#numChanges || this.reply) return;
    for (const message of state.messages) this.tree.add(message);
    if (state.current !== this.#current) this.failure = null;
    Object.assign(this, { title: state.title, updatedAt: state.updated_at });
    [this.#current, this.#model] = [state.current, state.model];
    this.#copy.confirm(state);
    this.#library.changed();
  }

  /** The question goes at the end, or else becomes a new version of the message `edited`. */
  ask({ text, images }, edited = null) {
    const parent = edited ? edited.parent : this.#current;
    const question = { id: newId("msg"), parent, role: "user", content: text, ...(images.length && { images }) };
    if (!this.#current) this.#takeTitle(question);
    this.draft.rename(this.id); // the name "new" is for the next blank conversation
    this.tree.add(question);
    if (!edited) this.#current = question.id;
    this.updatedAt = Date.now() / 1000;
    this.answer(question.id);
    this.#save({ hasWritten: true });
  }

  /** If the question has a reply, this makes another version of that. */
  async answer(questionId) {
    const reply = new Reply(questionId);
    Object.assign(this, { reply, failure: null });
    this.#model = this.model;
    this.#library.changed();
    try {
      const request = await requestFor(this.tree.pathTo(questionId), this.#model, this.id);
      for await (const chunk of streamChat(request, reply.signal)) {
        if (reply.signal.aborted) return;
        reply.take(chunk);
      }
      this.#finish(reply);
    } catch (error) {
      this.#finish(reply, error);
    }
  }

  stop() {
    if (this.reply) this.#finish(this.reply);
  }

  showVersion(message) {
    this.#current = this.tree.newestBelow(message);
    this.failure = null;
    this.#save();
  }

  chooseModel(name) {
    this.#model = name;
    this.#save();
  }

  retrySave() {
    if (!this.reply && this.#needsSaving()) this.#save();
  }

  /** The page is going, and with it the saves that wait their turn. */
  leave() {
    this.stop();
    if (this.#needsSaving()) sendOnLeaving(this.#copy.requestFor(this.#state));
  }

  /** A title that came from a refused first question gives way to the next one's. */
  #takeTitle(question) {
    const isFromRefused = this.tree.childrenOf("").some((first) => titleOf(first) === this.title);
    if (isFromRefused) this.#library.rename(this, titleOf(question));
    this.title ||= titleOf(question);
  }

  /** What a failed attempt gave is kept as a version, and is shown only where it hides nothing. */
  #finish(reply, error = null) {
    if (this.reply !== reply) return;
    const { id, parent, figures } = reply.message;
    const wasUnanswered = this.#current === parent;
    reply.end(Boolean(error));
    this.reply = null;
    this.#model ||= figures.model ?? "";
    if (!reply.isEmpty) this.tree.add(reply.message);
    if (!reply.isEmpty && (!error || wasUnanswered)) this.#current = id;
    if (error) this.failure = { text: explain(error, wasUnanswered ? "" : STILL_SHOWN), question: parent };
    if (wasUnanswered && isRefusal(error)) this.#giveBack(error);
    this.#save({ hasWritten: true });
  }

  /** Of several questions in a row, the earlier ones may be at fault. So those go first, and the last is asked alone. */
  #giveBack(error) {
    const { messages } = this;
    const unanswered = messages.slice(messages.findLastIndex(({ role }) => role !== "user") + 1);
    const last = unanswered.length > 1 ? unanswered.pop() : null;
    for (const { content, images } of unanswered) this.draft.append({ text: content, images });
    this.#current = unanswered[0].parent;
    if (last) this.ask({ text: last.content, images: last.images ?? [] });
    this.failure = { text: explain(error, GIVEN_BACK) };
  }

  #needsSaving() {
    return this.#library.isStoring && !this.isBlank && !this.#copy.has(this.#state);
  }

  /** Saves run in turn. One that fails is made good by the next. */
  #save(options) {
    this.#numChanges++;
    this.saved = this.saved
      .then(() => this.#needsSaving() && this.#store(options))
      .catch((error) => alertUser(this, `“${this.title}” is not saved. ${error.message}`, () => this.retrySave()));
    this.#library.changed();
  }

  async #store(options) {
    const saving = this.#copy.save(this.#state, options);
    this.#noteId();
    await saving.finally(() => this.#noteId());
    this.#numChanges++; // a copy that was asked for meanwhile may be from before this save
    clearAlert(this);
    this.#library.tellOtherTabs();
  }

  /** The address and the draft have the id from now on, so that a reload finds them. */
  #noteId() {
    this.draft.rename(this.id);
    this.#library.changed();
  }
}

/** Many questions start alike, so it goes on past the first line. */
function titleOf({ content, images }) {
  const characters = [...(content.trim() || images?.[0].name || "").slice(0, 50 * TITLE_LENGTH).replace(/\s+/g, " ")];
  return characters.length > TITLE_LENGTH ? `${characters.slice(0, TITLE_LENGTH - 1).join("")}…` : characters.join("");
}
