// A conversation's copy on the server. Each save is one request that needs no answer to an earlier one and may be repeated.
// Saves only add messages, so tabs that disagree make versions and overwrite nothing.

import { call } from "../api.js";
import { newId } from "./ids.js";
import { uploadImage } from "./image-store.js";

const imageIdsOf = (messages) => messages.flatMap(({ images = [] }) => images.map(({ id }) => id));

/** A `state` is a conversation's title, all of its messages, the id of the current one, and its model. */
export class ServerCopy {
  exists; // as far as is known
  #ids = new Set(); // of the messages and images that the server is known to have
  #current = ""; // this and the model are null while a save that changes them has had no answer
  #model = "";

  /** Without an id, there is no copy yet. */
  constructor(id) {
    this.id = id;
    this.exists = Boolean(id);
  }

  has({ messages, current, model }) {
    const ids = [...messages.map(({ id }) => id), ...imageIdsOf(messages)];
    return current === this.#current && model === this.#model && ids.every((id) => this.#ids.has(id));
  }

  /** The server has this state, and its images but for those in `lacking`. */
  confirm({ messages, current, model }, lacking = []) {
    this.exists = true;
    this.#ids = new Set([...messages.map(({ id }) => id), ...imageIdsOf(messages)]);
    for (const id of lacking) this.#ids.delete(id);
    this.#current = current;
    this.#model = model;
  }

  /** The request that brings the copy up to date, which counts as sent, and the images to upload after it. */
  requestFor({ title, messages, current, model }) {
    this.id ??= newId("chat");
    const body = { messages: messages.filter(({ id }) => !this.#ids.has(id)) };
    if (body.messages.length || current !== this.#current) [body.current, this.#current] = [current, null];
    if (model !== this.#model) [body.model, this.#model] = [model, null];
    const images = [...new Set(imageIdsOf(messages))].filter((id) => !this.#ids.has(id));
    if (this.exists) return { path: `conversations/${this.id}/messages`, body, images };
    return { path: "conversations", body: { ...body, id: this.id, title }, images };
  }

  /** A deleted conversation is saved anew if the user has just written in it, as is one whose start the server lacks. */
  async save(state, { hasWritten = false } = {}) {
    const { path, body, images } = this.requestFor(state);
    try {
      await call("POST", path, body);
    } catch (error) {
      if (error.code === "not_found" ? !hasWritten : error.code !== "conflict") throw error;
      this.confirm({ messages: [], current: "", model: "" });
      Object.assign(this, { id: null, exists: false });
      return this.save(state);
    }
    this.confirm(state, images);
    for (const id of images) {
      await uploadImage(id, this.id);
      this.#ids.add(id);
    }
  }
}
