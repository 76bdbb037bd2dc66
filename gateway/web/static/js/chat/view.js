// The open conversation.

import { byId, following, setText } from "../dom.js";
import { Composer } from "./composer.js";
import { viewOf } from "./message.js";

const LEAST_PAUSE_MS = 40;
// After a drawing, rest this many times as long as it took, so a huge block cannot take over the page.
const REST_FACTOR = 8;

export class ChatView {
  chat = null;
  #views = [];
  #composer = new Composer(() => this.#scrollToEnd());
  #scroller = byId("thread-scroller");
  #reply = null;
  #timer = null;
  #restUntil = 0;

  constructor() {
    // When the composer or a notice grows, the thread gives up its top and not its end.
    let lastHeight = 0;
    new ResizeObserver(([{ contentRect }]) => {
      this.#scroller.scrollTop += Math.max(0, lastHeight - contentRect.height);
      lastHeight = contentRect.height;
    }).observe(this.#scroller);
  }

  show(chat) {
    this.chat = chat;
    this.#reply = null;
    this.#composer.show(chat);
    this.update();
    this.#scrollToEnd();
  }

  update() {
    const { chat } = this;
    if (!chat) return;
    const focused = document.activeElement;
    const place = this.#views.findIndex(({ node }) => node.contains(focused));
    following(this.#scroller, () => {
      this.#showMessages();
      this.#showProblem();
      this.#composer.update();
    });
    if (!focused.isConnected || focused.hidden) this.#restoreFocus(focused, this.#views[place]);
    if (chat.reply) chat.reply.onGrowth = () => chat === this.chat && this.#drawSoon();
    if (this.#reply !== chat.reply) byId("announcer").textContent = chat.reply ? "Replying" : "The reply has ended";
    this.#reply = chat.reply;
  }

  #showMessages() {
    const { chat } = this;
    const { messages } = chat;
    const views = this.#views;
    let same = 0;
    while (same < views.length && views[same].message === messages[same]) same++;
    for (const view of views.splice(same)) view.node.remove();
    for (const message of messages.slice(same)) {
      views.push(viewOf(message, chat));
      byId("thread").append(views.at(-1).node);
    }
    for (const view of views) view.update();
  }

  /** The arrow that led to another version has gone with its message, and the same one of `view` takes over. */
  #restoreFocus(focused, view) {
    const arrow = focused.closest(".versions") && view?.node.querySelector(`[aria-label="${focused.ariaLabel}"]`);
    (arrow || this.#composer).focus();
  }

  #showProblem() {
    const { chat } = this;
    const last = this.#views.at(-1)?.message;
    const unanswered = last?.role === "user" && { text: "This message has no reply.", question: last.id };
    const { text, question } = chat.failure ?? (unanswered || {});
    const [notice, again] = [byId("failure"), byId("try-again")];
    notice.hidden = !text;
    notice.classList.toggle("error", Boolean(chat.failure));
    setText(notice.firstElementChild, text ?? "");
    Object.assign(again, { hidden: !question, onclick: () => chat.answer(question) });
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
