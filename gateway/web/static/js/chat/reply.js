// What is asked of the model, and the reply as it arrives.

import { preferences } from "../preferences.js";
import { newId } from "./copy.js";

export function requestFor(history) {
  const { model, system, temperature, maxTokens } = preferences;
  const messages = [];
  for (const { role, content } of [{ role: "system", content: system }, ...history]) {
    if (!content.trim()) continue;
    // A message may have got no answer, and many templates refuse two in a row from one side.
    if (messages.at(-1)?.role === role) messages.at(-1).content += `\n\n${content}`;
    else messages.push({ role, content });
  }
  return {
    ...(model && { model }),
    messages,
    ...(temperature && { temperature: Number(temperature) }),
    ...(maxTokens && { max_tokens: Number(maxTokens) }),
  };
}

export class Reply {
  message = { id: newId("msg"), role: "assistant", content: "", reasoning: "", figures: {} };
  onGrowth = () => {};
  #controller = new AbortController();
  #sent = performance.now();
  #first = 0;
  #last = 0;
  #numPieces = 0;

  get signal() {
    return this.#controller.signal;
  }

  /** A reply that the model ended at once is still a reply. */
  get isEmpty() {
    return !this.#numPieces && ["stopped", "error"].includes(this.message.figures.finish_reason);
  }

  take({ choices: [choice], usage }) {
    const { message } = this;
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
  end(failure) {
    this.#controller.abort();
    const { figures } = this.message;
    figures.finish_reason ??= failure ? "error" : "stopped";
    const gaps = (figures.tokens ?? this.#numPieces) - 1;
    if (gaps > 0 && this.#last > this.#first) figures.tokens_per_second = (1000 * gaps) / (this.#last - this.#first);
    if (this.#first) figures.first_token_seconds = (this.#first - this.#sent) / 1000;
  }
}
