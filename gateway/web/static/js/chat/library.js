// The conversations that this tab knows: the server's, and those that are only here.

import { call, isMissing, noteOwner } from "../api.js";
import { alertUser } from "../dom.js";
import { Chat } from "./chat.js";
import { isStoredAddress } from "./copy.js";
import { deliverOutbox } from "./outbox.js";

export class Library {
  isStoring = true;
  note = ""; // why nothing is stored
  olderThan = null; // the id after which the server has more to list
  #chats = new Set();
  #blank = null;
  #numEdits = 0; // renamings and deletions

  constructor(onChange) {
    this.changed = onChange;
  }

  get chats() {
    return [...this.#chats].filter((chat) => chat.id || chat.messages.length).sort((a, b) => b.updatedAt - a.updatedAt);
  }

  /** The same one until it is used, so that its draft stays. */
  blank() {
    if (!this.#blank || this.#blank.messages.length) this.#chats.add((this.#blank = new Chat(this)));
    return this.#blank;
  }

  async open(address) {
    const known = this.#find(address);
    if (!known && !isStoredAddress(address)) return this.blank();
    await deliverOutbox();
    const chat = known ?? this.#adopt(await this.read(`conversations/${address}`));
    await chat.load().catch((error) => {
      if (chat.messages.length) return;
      if (isMissing(error)) this.#chats.delete(chat);
      throw error;
    });
    return chat;
  }

  async list({ older = false } = {}) {
    try {
      await deliverOutbox();
      const page = await this.read(older ? `conversations?after=${this.olderThan}` : "conversations");
      noteOwner(page);
      this.isStoring = page.stored;
      this.note = page.stored ? "" : `Conversations last only until this page is reloaded. ${page.reason}`;
      this.olderThan = page.has_more ? page.data.at(-1).id : null;
      for (const summary of page.data) this.#adopt(summary);
      for (const chat of this.#chats) chat.retrySave();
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
      this.#numEdits++;
    } catch (error) {
      alertUser(`The conversation was not renamed. ${error.message}`);
    }
    this.changed();
  }

  /** Resolves to whether it is gone. */
  async delete(chat) {
    try {
      chat.stop();
      await chat.saved;
      if (chat.id) await call("DELETE", `conversations/${chat.id}`).catch(unlessMissing);
    } catch (error) {
      alertUser(`The conversation was not deleted. ${error.message}`);
      return false;
    }
    this.#chats.delete(chat);
    this.#numEdits++;
    this.changed();
    return true;
  }

  /** What has arrived of each reply is saved. */
  leave() {
    for (const chat of this.#chats) chat.leave();
  }

  #find(address) {
    return [...this.#chats].find((chat) => chat.answersTo(address));
  }

  #adopt({ id, title, updated_at }) {
    const chat = this.#find(id) ?? new Chat(this, id);
    this.#chats.add(Object.assign(chat, { title, updatedAt: updated_at }));
    return chat;
  }
}

/** A conversation may have been deleted elsewhere, or its first save may have failed. */
function unlessMissing(error) {
  if (!isMissing(error)) throw error;
}
