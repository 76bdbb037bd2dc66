// The conversations that this tab knows: the server's, and those that are only here.

import { alertUser, clearAlert } from "../alerts.js";
import { call, isMissing, learnOwner, noteOwner } from "../api.js";
import { SERVER_PATH } from "../preferences.js";
import { Chat } from "./chat.js";
import { eraseDrafts } from "./draft.js";
import { isStoredAddress } from "./ids.js";
import { deliverOutbox } from "./outbox.js";

const PAGE_LENGTH = 100;
const MAX_PAGE_LENGTH = 1000;

export class Library {
  isStoring = true;
  note = ""; // why nothing is stored
  olderThan = null; // the id after which the server has more to list
  shown = null; // the conversation that is open
  words = ""; // that the listed conversations were searched for
  excerpts = new Map(); // for each conversation that the server has listed, where it has those words
  #wantedWords = "";
  #chats = new Set();
  #blank = null;
  #numEdits = 0; // renamings and deletions, and whatever other tabs did
  #onGone;
  #otherTabs = new BroadcastChannel(`ktserve.chats ${SERVER_PATH}`);

  constructor({ onChange, onGone }) {
    this.changed = onChange;
    this.#onGone = onGone;
    this.#otherTabs.onmessage = () => {
      this.#numEdits++;
      if (!document.hidden) this.catchUp();
    };
  }

  get chats() {
    const isFound = (chat) => !this.words || this.excerpts.has(chat) || hasWords(chat, this.words);
    return [...this.#chats].filter((chat) => !chat.isBlank && isFound(chat)).sort((a, b) => b.updatedAt - a.updatedAt);
  }

  /** The same one until it is used, so that its draft stays. */
  blank() {
    if (!this.#blank?.isBlank) this.#chats.add((this.#blank = new Chat(this)));
    return this.#blank;
  }

  async open(address) {
    await learnOwner().catch(() => {}); // drafts are stored under that name
    const known = this.#find(address);
    if (!known && !isStoredAddress(address)) return this.blank();
    await deliverOutbox();
    const chat = known ?? new Chat(this, address);
    await chat.load().catch((error) => {
      if (error.code === "not_found" && chat.isSettled) this.#drop(chat);
      else if (!chat.tree.isEmpty) return;
      throw error;
    });
    const listed = this.#find(address); // the list may have come meanwhile
    if (listed && listed !== chat) return this.open(address);
    this.#chats.add(chat);
    return chat;
  }

  /** Another tab or device may have changed things. */
  async catchUp() {
    await this.list();
    const chat = this.shown;
    await chat?.load().catch((error) => {
      if (error.code !== "not_found" || !chat.isSettled) return;
      this.blank().draft.append(chat.draft.take());
      this.#drop(chat);
    });
  }

  search(words) {
    this.#wantedWords = words.trim();
    return this.list();
  }

  async list({ older = false } = {}) {
    const words = this.#wantedWords;
    const settled = [...this.#chats].filter((chat) => chat.isSettled);
    try {
      await deliverOutbox();
      const page = await this.read(this.#listPath(words, older));
      if (words !== this.#wantedWords) return;
      this.#takePage(page, words, older);
      // What the list no longer has was deleted, or else is now so old that it comes with a later page.
      const unlisted = page.stored && !words && !older ? settled.filter((chat) => !this.excerpts.has(chat)) : [];
      for (const chat of unlisted) if (chat !== this.shown && chat.isSettled) this.#chats.delete(chat);
      this.retrySaves();
    } catch (error) {
      this.note = `The list cannot be loaded. ${error.message}`;
    }
    this.changed();
  }

  /** An answer that may be older than a renaming or a deletion would undo it, so it is asked for again. */
  async read(path) {
    const numEdits = this.#numEdits;
    const answer = await call("GET", path);
    return numEdits === this.#numEdits ? answer : this.read(path);
  }

  async rename(chat, title) {
    try {
      await chat.saved;
      if (chat.id) await call("PATCH", `conversations/${chat.id}`, { title }).catch(unlessMissing);
      chat.title = title;
      this.#noteEdit("renaming");
    } catch (error) {
      alertUser("renaming", `The conversation was not renamed. ${error.message}`);
    }
    this.changed();
  }

  async delete(chat) {
    try {
      chat.stop();
      await chat.saved;
      if (chat.id) await call("DELETE", `conversations/${chat.id}`).catch(unlessMissing);
      this.#noteEdit("deleting");
      this.#drop(chat);
    } catch (error) {
      alertUser("deleting", `The conversation was not deleted. ${error.message}`);
    }
  }

  retrySaves() {
    for (const chat of this.#chats) chat.retrySave();
  }

  tellOtherTabs() {
    this.#otherTabs.postMessage("changed");
  }

  /** What has arrived of each reply is saved. */
  leave() {
    for (const chat of this.#chats) chat.leave();
  }

  /** Listing again covers as many as were listed before, so that all of those are brought up to date. */
  #listPath(search, older) {
    const limit = search === this.words && !older ? Math.min(this.excerpts.size, MAX_PAGE_LENGTH) : 0;
    const query = { ...(search && { search }), ...(older && { after: this.olderThan }), ...(limit > PAGE_LENGTH && { limit }) };
    return ["conversations", String(new URLSearchParams(query))].filter(Boolean).join("?");
  }

  #takePage(page, words, older) {
    noteOwner(page);
    if (this.#blank?.isBlank) this.#blank.draft.rename("new"); // it may be from before the server could name its owner
    this.words = words;
    this.isStoring = page.stored;
    this.note = page.stored ? "" : `Conversations last only until this page is reloaded. ${page.reason}`;
    this.olderThan = page.has_more ? page.data.at(-1).id : null;
    if (!older) this.excerpts.clear();
    for (const { id, title, updated_at, excerpt = "" } of page.data) {
      const chat = Object.assign(this.#find(id) ?? new Chat(this, id), { title, updatedAt: updated_at });
      this.#chats.add(chat);
      this.excerpts.set(chat, excerpt);
    }
  }

  #find(address) {
    return [...this.#chats].find((chat) => chat.answersTo(address));
  }

  #noteEdit(subject) {
    this.#numEdits++;
    clearAlert(subject);
    this.tellOtherTabs();
  }

  #drop(chat) {
    this.#chats.delete(chat);
    if (chat.id) eraseDrafts(chat.id);
    clearAlert(chat);
    this.#onGone(chat);
    this.changed();
  }
}

/** The server searches only what it has. */
function hasWords(chat, words) {
  const text = [chat.title, ...chat.tree.all.map(({ content }) => content)].join("\n").toLowerCase();
  return words.toLowerCase().split(/\s+/).every((word) => text.includes(word));
}

/** A conversation may have been deleted elsewhere, or its first save may have failed. */
function unlessMissing(error) {
  if (!isMissing(error)) throw error;
}
