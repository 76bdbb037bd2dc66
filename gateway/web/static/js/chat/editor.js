// The form in which a question is rewritten.

import { element, setText } from "../dom.js";
import { whyUnsendable } from "./composer.js";
import { Gallery } from "./gallery.js";

export class Editor {
  #chat;
  #draft;
  #gallery = new Gallery();
  #note = element("span", { class: "muted" });
  #box = element("textarea", { rows: 4, dir: "auto", "aria-label": "Edited message" });

  constructor(message, chat, onClose) {
    const draft = (this.#draft = chat.draftOfEdit(message));
    this.#chat = chat;
    if (draft.isEmpty) Object.assign(draft, { text: message.content, images: message.images ?? [] });
    const close = () => {
      onClose();
      return draft.take();
    };
    const onsubmit = (event) => {
      event.preventDefault();
      this.#draw();
      if (!draft.isEmpty && !chat.reply && !whyUnsendable(draft, chat)) chat.ask(close(), message);
    };
    const buttons = element("div", { class: "buttons" }, [
      this.#note,
      element("button", { type: "button", onclick: close }, "Cancel"),
      element("button", { class: "primary" }, "Send the edit"),
    ]);
    this.node = element("form", { onsubmit }, [this.#gallery.node, this.#box, buttons]);
    this.#box.value = draft.text;
    this.#box.oninput = () => this.#change({ text: this.#box.value });
    this.#draw();
  }

  focus() {
    this.#box.focus();
  }

  #change(changes) {
    this.#draft.change(changes);
    this.#draw();
  }

  #draw() {
    this.#gallery.show(this.#draft.images, this.#chat.id, (images) => this.#change({ images }));
    setText(this.#note, whyUnsendable(this.#draft, this.#chat));
  }
}
