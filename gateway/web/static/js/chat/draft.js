// What the user has written and not sent. It is stored twice: for this tab, so that two tabs each get their own back
// after a reload, and for the browser, so that it outlives the tab. Only a key of the same name sees it.

import { alertUser, clearAlert } from "../alerts.js";
import { owner } from "../api.js";
import { attempt, SERVER_PATH } from "../preferences.js";

// The browser's storage holds about five million characters, and the outbox needs room there too.
const MAX_LASTING_CHARACTERS = 1_000_000;

const keyOf = (name) => name && `ktserve.draft.v1 ${SERVER_PATH} ${JSON.stringify(owner)} ${name}`;

export class Draft {
  text = "";
  images = [];
  #key = null;

  /** Without a name, it is not stored. */
  constructor(name) {
    this.rename(name);
  }

  get isEmpty() {
    return !this.text.trim() && !this.images.length;
  }

  change(changes) {
    Object.assign(this, changes);
    this.#erase();
    if (!this.#key || this.isEmpty || this.#write()) clearAlert("draft");
    else alertUser("draft", "The browser has no room for what you are writing, so a reload would lose it.");
  }

  append({ text, images = [] }) {
    this.change({ text: [this.text, text].filter(Boolean).join("\n\n"), images: [...this.images, ...images] });
  }

  /** Empties it, and returns what it had. */
  take() {
    const { text, images } = this;
    this.change({ text: "", images: [] });
    return { text, images };
  }

  /** What is stored under that name goes before what it has, which may have been written before the owner was known. */
  rename(name) {
    const key = keyOf(name);
    if (key === this.#key) return;
    this.#erase();
    this.#key = key;
    const stored = key && attempt(() => JSON.parse(sessionStorage.getItem(key) ?? localStorage.getItem(key)));
    const [own, wasEmpty] = [{ ...this }, this.isEmpty];
    Object.assign(this, stored);
    if (!wasEmpty) this.append(JSON.stringify(this) === JSON.stringify(own) ? {} : own);
  }

  /** False if it is too large. A browser that stores nothing at all was told to, and needs no warning. */
  #write() {
    const entry = JSON.stringify(this);
    if (entry.length <= MAX_LASTING_CHARACTERS) attempt(() => localStorage.setItem(this.#key, entry));
    try {
      sessionStorage.setItem(this.#key, entry);
      return true;
    } catch (error) {
      return error.name !== "QuotaExceededError";
    }
  }

  #erase() {
    if (this.#key) erase(this.#key);
  }
}

/** Those of a conversation's composer and of its edits, whose names start with its id. */
export function eraseDrafts(chatId) {
  const keys = attempt(() => [...Object.keys(localStorage), ...Object.keys(sessionStorage)]) ?? [];
  keys.filter((key) => key.startsWith(keyOf(chatId))).forEach(erase);
}

function erase(key) {
  attempt(() => [sessionStorage, localStorage].forEach((storage) => storage.removeItem(key)));
}
