// The open conversation and its composer.

import { byId, element, following } from "../dom.js";
import { viewOf } from "./message.js";

const LEAST_PAUSE_MS = 40;
// After a drawing, rest this many times as long as it took, so a huge block cannot take over the page.
const REST_FACTOR = 8;

const hasKeyboard = () => matchMedia("(hover: hover)").matches;

export class ChatView {
  chat = null;
  #views = [];
  #box = byId("message");
  #scroller = byId("thread-scroller");
  #problem = null;
  #reply = null;
  #timer = null;
  #restUntil = 0;

  constructor() {
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      this.#send();
    };
    byId("stop").onclick = () => this.chat.stop();
    this.#box.oninput = () => this.#setDraft(this.#box.value);
    this.#box.onkeydown = (event) => {
      // An input method's Enter picks a word; Safari shows that only by the key code.
      const isComposing = event.isComposing || event.keyCode === 229;
      if (event.key !== "Enter" || event.shiftKey || isComposing || !hasKeyboard()) return;
      event.preventDefault();
      this.#send();
    };
  }

  show(chat) {
    this.chat = chat;
    this.#reply = null;
    this.#setDraft(chat.draft);
    this.update();
    this.#scrollToEnd();
    if (hasKeyboard()) this.#box.focus();
  }

  update() {
    const { chat } = this;
    if (!chat) return;
    const focused = document.activeElement;
    following(this.#scroller, () => {
      this.#showMessages();
      this.#showProblem();
    });
    byId("send").hidden = Boolean(chat.reply);
    byId("stop").hidden = !chat.reply;
    if (hasKeyboard() && (!focused.isConnected || focused.hidden)) this.#box.focus();
    if (chat.reply) chat.reply.onGrowth = () => chat === this.chat && this.#drawSoon();
    if (this.#reply !== chat.reply) byId("announcer").textContent = chat.reply ? "Replying" : "The reply has ended";
    this.#reply = chat.reply;
  }

  #showMessages() {
    const { chat } = this;
    const views = this.#views;
    let same = 0;
    while (same < views.length && views[same].message === chat.messages[same]) same++;
    for (const view of views.splice(same)) view.node.remove();
    for (const message of chat.messages.slice(same)) {
      views.push(viewOf(message));
      byId("thread").append(views.at(-1).node);
    }
    views.forEach((view, index) => {
      const isLast = index === views.length - 1;
      view.update({
        isArriving: isLast && Boolean(chat.reply),
        edit: !chat.reply && view.message.role === "user" ? (text) => chat.ask(text, index) : null,
        regenerate: isLast && !chat.reply ? () => chat.regenerate() : null,
      });
    });
  }

  #showProblem() {
    const { chat } = this;
    const isUnanswered = chat.messages.at(-1)?.role === "user";
    const text = chat.failure || (isUnanswered ? "This message has no reply." : "");
    if (text === (this.#problem?.firstChild.textContent ?? "") && !this.#problem?.nextSibling) return;
    this.#problem?.remove();
    this.#problem = null;
    if (!text) return;
    this.#problem = element("div", { class: `notice failure ${chat.failure && "error"}`, role: "alert" }, [
      element("span", {}, text),
      element("button", { onclick: () => this.chat.regenerate() }, "Try again"),
    ]);
    byId("thread").append(this.#problem);
  }

  #send() {
    const text = this.#box.value;
    if (!text.trim() || this.chat.reply) return;
    this.#setDraft("");
    this.chat.ask(text);
    this.#scrollToEnd();
  }

  #setDraft(text) {
    if (this.#box.value !== text) this.#box.value = text;
    this.chat.draft = text;
    this.#box.style.height = "auto";
    this.#box.style.height = `${this.#box.scrollHeight}px`;
  }

  #drawSoon() {
    this.#timer ??= setTimeout(() => {
      const started = performance.now();
      following(this.#scroller, () => this.#views.at(-1)?.draw?.());
      const now = performance.now();
      this.#restUntil = now + Math.max(LEAST_PAUSE_MS, REST_FACTOR * (now - started));
      this.#timer = null;
    }, this.#restUntil - performance.now());
  }

  #scrollToEnd() {
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }
}
