// How one message looks, and what can be done with it.

import { copyButton, element, iconButton, setText } from "../dom.js";
import { count, rate, seconds } from "../format.js";
import { MarkdownStream } from "../markdown/stream.js";
import { models } from "../models.js";
import { Editor } from "./editor.js";
import { Gallery } from "./gallery.js";

const ENDINGS = { stopped: "stopped", error: "cut off by an error", length: "cut off at the token limit" };

export const viewOf = (message, chat) => new (message.role === "assistant" ? ReplyView : QuestionView)(message, chat);

/** Arrows that lead to a message's other versions, and with each to all that followed it. */
class Versions {
  #place = element("span");
  #arrows = [iconButton("left", "Previous version"), iconButton("right", "Next version")];
  node = element("span", { class: "versions muted" }, [this.#arrows[0], this.#place, this.#arrows[1]]);

  show(message, chat) {
    const versions = chat.tree.childrenOf(message.parent);
    const index = versions.indexOf(message);
    this.node.hidden = versions.length < 2;
    setText(this.#place, `${index + 1} / ${versions.length}`);
    [versions[index - 1], versions[index + 1]].forEach((version, side) => {
      // A button that is really disabled would lose the focus.
      const ariaDisabled = !version || Boolean(chat.reply);
      Object.assign(this.#arrows[side], { ariaDisabled, onclick: () => ariaDisabled || chat.showVersion(version) });
    });
  }
}

class QuestionView {
  #chat;
  #parts;
  #versions = new Versions();
  #edit = iconButton("edit", "Edit", () => this.#openEditor().focus());

  constructor(message, chat) {
    this.message = message;
    this.#chat = chat;
    const gallery = new Gallery();
    gallery.show(message.images ?? [], chat.id);
    const bubble = element("div", { class: "bubble", dir: "auto" }, message.content);
    const footer = element("footer", {}, [copyButton("Copy message", message.content), this.#edit, this.#versions.node]);
    this.#parts = [gallery.node, bubble, footer];
    const label = message.role === "user" ? "Your message" : "System prompt";
    this.node = element("article", { class: message.role, "aria-label": label }, this.#parts);
    if (!chat.draftOfEdit(message).isEmpty) this.#openEditor();
  }

  update() {
    this.#edit.hidden = Boolean(this.#chat.reply) || this.message.role !== "user";
    this.#versions.show(this.message, this.#chat);
  }

  #openEditor() {
    const editor = new Editor(this.message, this.#chat, () => {
      this.node.replaceChildren(...this.#parts);
      this.#edit.focus();
    });
    this.node.replaceChildren(editor.node);
    return editor;
  }
}

class ReplyView {
  #thought = new MarkdownStream();
  #answer = new MarkdownStream();
  #summary = element("summary");
  #fold = element("details", { class: "reasoning", ontoggle: () => this.draw() }, [this.#summary, this.#thought.node]);
  #footer = element("footer");
  #versions = new Versions();
  #again = iconButton("again", "Regenerate", () => this.#chat.answer(this.message.parent));
  #figures = element("span", { class: "figures muted" });
  #chat;

  constructor(message, chat) {
    this.message = message;
    this.#chat = chat;
    this.node = element("article", { class: "assistant", "aria-label": "Reply" }, [this.#fold, this.#answer.node, this.#footer]);
  }

  update() {
    const { reply } = this.#chat;
    const isArriving = reply?.message === this.message;
    this.node.ariaBusy = isArriving;
    this.draw();
    if (isArriving) return;
    this.#again.hidden = Boolean(reply) || !this.message.parent;
    this.#versions.show(this.message, this.#chat);
    setText(this.#figures, describe(this.message.figures ?? {}));
    if (this.#footer.firstChild) return;
    this.#footer.append(this.#versions.node, copyButton("Copy reply", this.message.content), this.#again, this.#figures);
  }

  draw() {
    const { content, reasoning } = this.message;
    this.#fold.hidden = !reasoning;
    setText(this.#summary, this.node.ariaBusy === "true" && !content ? "Thinking…" : "Reasoning");
    if (this.#fold.open) this.#thought.show(reasoning);
    this.#answer.show(content);
  }
}

function describe(figures) {
  const has = (name) => typeof figures[name] === "number";
  const parts = [
    models.names.length > 1 && figures.model,
    has("tokens_per_second") && `${rate(figures.tokens_per_second)} tokens/s`,
    has("tokens") && `${count(figures.tokens)} tokens`,
    has("first_token_seconds") && `first after ${seconds(figures.first_token_seconds)}`,
    has("cached_tokens") && `${count(figures.cached_tokens)} of ${count(figures.prompt_tokens)} prompt tokens cached`,
    ENDINGS[figures.finish_reason],
  ];
  return parts.filter(Boolean).join(" · ");
}
