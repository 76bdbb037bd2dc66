// What is asked of the model, and the reply as it arrives.

import { models } from "../models.js";
import { preferences } from "../preferences.js";
import { newId } from "./ids.js";
import { imageUrl } from "./image-store.js";

const LEFT_OUT = "[An image was left out here.]";

export async function requestFor(history, model, chatId) {
  const { system, temperature, maxTokens } = preferences;
  const urlOf = ({ id }) => (models.readsImages(model) === false ? null : imageUrl(id, chatId));
  const turns = [];
  for (const { role, content, images = [] } of [{ role: "system", content: system }, ...history]) {
    const parts = (await Promise.all(images.map(urlOf))).map((url) => (url ? imagePart(url) : textPart(LEFT_OUT)));
    if (content.trim()) parts.push(textPart(content));
    // A message may have got no answer, and many templates refuse two in a row from one side.
    if (turns.at(-1)?.role === role) turns.at(-1).parts.push(...parts);
    else if (parts.length) turns.push({ role, parts });
  }
  const messages = turns.map(({ role, parts }) => ({ role, content: contentOf(parts) }));
  return {
    ...(model && { model }),
    messages,
    ...(temperature && { temperature: Number(temperature) }),
    ...(maxTokens && { max_tokens: Number(maxTokens) }),
  };
}

const textPart = (text) => ({ type: "text", text });
const imagePart = (url) => ({ type: "image_url", image_url: { url } });
const contentOf = (parts) => (parts.every(({ text }) => text) ? parts.map(({ text }) => text).join("\n\n") : parts);

export class Reply {
  onGrowth = () => {};
  #controller = new AbortController();
  #sent = performance.now();
  #first = 0;
  #last = 0;
  #numPieces = 0;

  constructor(parent) {
    this.message = { id: newId("msg"), parent, role: "assistant", content: "", reasoning: "", figures: {} };
  }

  get signal() {
    return this.#controller.signal;
  }

  /** A reply that the model ended at once is still a reply. */
  get isEmpty() {
    return !this.#numPieces && ["stopped", "error"].includes(this.message.figures.finish_reason);
  }

  take({ choices: [choice], usage, model }) {
    const { message } = this;
    message.figures.model = model;
    if (usage) {
      message.figures.tokens = usage.completion_tokens;
      message.figures.prompt_tokens = usage.prompt_tokens;
      message.figures.cached_tokens = usage.prompt_tokens_details.cached_tokens;
    }
    if (choice?.finish_reason) message.figures.finish_reason = choice.finish_reason;
    const reasoning = choice?.delta.reasoning_content ?? choice?.delta.reasoning ?? "";
    if (choice?.delta.content || reasoning) {
      message.content += choice.delta.content ?? "";
      message.reasoning += reasoning;
      this.#last = performance.now();
      this.#first ||= this.#last;
      this.#numPieces++;
      this.onGrowth();
    }
  }

  /** The server counts only a reply that it finishes. Of another, each piece is taken for a token. */
  end(hasFailed) {
    this.#controller.abort();
    const { figures } = this.message;
    figures.finish_reason ??= hasFailed ? "error" : "stopped";
    const gaps = (figures.tokens ?? this.#numPieces) - 1;
    if (gaps > 0 && this.#last > this.#first) figures.tokens_per_second = (1000 * gaps) / (this.#last - this.#first);
    if (this.#first) figures.first_token_seconds = (this.#first - this.#sent) / 1000;
  }
}
