// The server's chat models, and the one that the header shows.

import { byId, setText } from "./dom.js";

class Models {
  names = []; // empty until the server has told them
  onChange = () => {}; // when more is known of them
  #wanted = "";
  #unknown = new Set(); // names that the server has refused
  #readsImages = new Map();

  /** The one to ask. An empty name means the server's first. */
  get shown() {
    return this.resolve(this.#wanted);
  }

  /** The server may no longer have a model that was once chosen. */
  resolve(name) {
    if (this.names.length) return this.names.includes(name) ? name : this.names[0];
    return this.#unknown.has(name) ? "" : name;
  }

  /** Undefined until the server has described that model. */
  readsImages(name) {
    return this.#readsImages.get(this.resolve(name));
  }

  show(name) {
    this.#wanted = name;
    this.#draw();
  }

  /** The server does not know the shown model. */
  forget() {
    this.#unknown.add(this.#wanted);
    this.names = [];
  }

  learn({ model, models, reads_images = false }) {
    const isKnown = String(models) === String(this.names) && this.#readsImages.get(model) === reads_images;
    if (isKnown) return; // replacing the options would close the list under the user's hand
    this.names = models;
    this.#readsImages.set(model, reads_images);
    byId("model-choice").replaceChildren(...models.map((name) => new Option(name, name)));
    this.#draw();
    this.onChange();
  }

  #draw() {
    if (!this.names.length) return;
    const choice = byId("model-choice");
    setText(byId("model"), this.shown);
    byId("model").hidden = this.names.length > 1;
    choice.hidden = this.names.length === 1;
    if (choice.value !== this.shown) choice.value = this.shown;
  }
}

export const models = new Models();
