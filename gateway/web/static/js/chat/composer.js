// The box in which the open conversation's next message is written, with its images.

import { byId, hasKeyboard, setText } from "../dom.js";
import { count } from "../format.js";
import { models } from "../models.js";
import { Gallery } from "./gallery.js";
import { dataUrlOf } from "./image-file.js";
import { keepImage } from "./image-store.js";

const MAX_IMAGES = 16;
// Twice a context of a million tokens. A much longer message could not be saved, and no later one with it.
const MAX_CHARACTERS = 8_000_000;

const readsOnlyText = (chat) => models.readsImages(chat.model) === false;

/** Empty if it can be sent. */
export function whyUnsendable({ text, images }, chat) {
  if (text.length > MAX_CHARACTERS) return `A message may have ${count(MAX_CHARACTERS)} characters, and this has ${count(text.length)}.`;
  if (images.length && readsOnlyText(chat)) return `${chat.model} reads only text. Remove the images, or choose another model.`;
  return "";
}

export class Composer {
  #chat = null;
  #box = byId("message");
  #gallery = new Gallery();
  #attaching = Promise.resolve(); // once the files so far have been read
  #fileProblems = [];
  #onSent;

  constructor(onSent) {
    this.#onSent = onSent;
    byId("composer").prepend(this.#gallery.node);
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      this.#send();
    };
    byId("stop").onclick = () => this.#chat.stop();
    this.#box.oninput = () => this.#change({ text: this.#box.value });
    this.#box.onkeydown = (event) => {
      // An input method's Enter picks a word; Safari shows that only by the key code.
      const isComposing = event.isComposing || event.keyCode === 229;
      if (event.key !== "Enter" || event.shiftKey || isComposing || !hasKeyboard()) return;
      event.preventDefault();
      this.#send();
    };
    this.#listenForFiles();
  }

  show(chat) {
    this.#chat = chat;
    this.#fileProblems = [];
    this.update();
    this.#fit();
    this.focus();
  }

  focus() {
    if (hasKeyboard()) this.#box.focus();
  }

  update() {
    const chat = this.#chat;
    if (this.#box.value !== chat.draft.text) {
      this.#box.value = chat.draft.text;
      this.#fit();
    }
    this.#gallery.show(chat.draft.images, chat.id, (images) => this.#change({ images }));
    byId("attach").hidden = !models.readsImages(chat.model);
    byId("send").hidden = Boolean(chat.reply);
    byId("stop").hidden = !chat.reply;
    const leavesOutImages = readsOnlyText(chat) && chat.messages.some(({ images }) => images);
    const note = leavesOutImages ? `${chat.model} reads only text, so it is not sent this conversation's images.` : "";
    setText(byId("composer-note"), this.#fileProblems.join(" ") || whyUnsendable(chat.draft, chat) || note);
  }

  #listenForFiles() {
    const picker = byId("picker");
    byId("attach").onclick = () => picker.click();
    picker.onchange = () => {
      this.#attach(picker.files);
      picker.value = "";
    };
    const take = (event, { files }) => {
      if (!files.length) return;
      event.preventDefault(); // or the browser would open a dropped file in the page's place
      if (!byId("chat-view").hidden) this.#attach(files);
    };
    this.#box.onpaste = (event) => {
      // Office programs copy a picture of the text along with it.
      const isRichText = ["text/plain", "text/html"].every((type) => event.clipboardData.types.includes(type));
      if (!isRichText) take(event, event.clipboardData);
    };
    addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    addEventListener("drop", (event) => take(event, event.dataTransfer));
  }

  #attach(files) {
    const chat = this.#chat;
    this.#fileProblems = [];
    for (const file of files) {
      this.#attaching = this.#attaching
        .then(() => addImage(chat, file))
        .catch(({ message }) => this.#fileProblems.includes(message) || this.#fileProblems.push(message))
        .then(() => this.update());
    }
    this.focus();
  }

  #change(changes) {
    this.#chat.draft.change(changes);
    this.#fileProblems = [];
    this.update();
    this.#fit();
  }

  /** It waits for files that are being read, and stays if one of those fails. */
  async #send() {
    const chat = this.#chat;
    this.#fileProblems = [];
    await this.#attaching;
    if (chat.draft.isEmpty || chat.reply || this.#fileProblems.length || whyUnsendable(chat.draft, chat)) return;
    chat.ask(chat.draft.take());
    this.#onSent();
  }

  #fit() {
    this.#box.style.height = "auto";
    this.#box.style.height = `${this.#box.scrollHeight}px`;
  }
}

async function addImage(chat, file) {
  if (readsOnlyText(chat)) throw new Error(`${chat.model} reads only text.`);
  if (chat.draft.images.length >= MAX_IMAGES) throw new Error(`A message may have ${MAX_IMAGES} images.`);
  const id = await keepImage(await dataUrlOf(file));
  chat.draft.append({ images: [{ id, name: file.name || "image" }] });
}
