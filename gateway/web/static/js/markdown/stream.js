// Shows Markdown that keeps growing. New text appears at once, plain, and is formatted when the server has rendered it.

import { element, following } from "../dom.js";
import { renderSoon } from "./renderer.js";
import { redraw } from "./trees.js";

const LINE_END = /\r\n?|\n/g;

export class MarkdownStream {
  node = element("div", { class: "markdown" });
  isGrowing = false;
  #source = "";
  #numRendered = 0; // characters
  #numSettled = 0; // those of the blocks that can no longer change, which are not rendered again
  #numSettledBlocks = 0;
  #openBlocks = [];
  #isRefused = false;
  // The text that is not rendered yet: what continues the last block, and what follows it.
  #continuation = element("span", { class: "unrendered" });
  #rest = element("div", { class: "unrendered", dir: "auto" });

  /** `source` must extend the one that was last shown. */
  show(source) {
    if (source.length === this.#source.length) return;
    this.isGrowing = Boolean(this.#source);
    this.#source = source;
    this.#showUnrendered();
    if (!this.#isRefused && source.trimEnd().length > this.#numRendered) renderSoon(this);
  }

  /** Without its last spaces, which the server would drop and the next word needs. */
  nextText() {
    return this.#source.slice(this.#numSettled).trimEnd();
  }

  take(text, rendering) {
    this.#isRefused = !rendering;
    if (!rendering) return;
    const { blocks, settled_blocks: numBlocks, settled_lines: numLines } = rendering;
    following(this.node.closest(".scroller"), () => {
      this.#continuation.remove();
      redraw(this.node, this.#openBlocks, blocks, this.#numSettledBlocks);
      this.#numRendered = this.#numSettled + text.length;
      this.#showUnrendered();
    });
    const lastEnd = [...text.matchAll(LINE_END)][numLines - 1];
    this.#numSettled += lastEnd ? lastEnd.index + lastEnd[0].length : 0;
    this.#numSettledBlocks += numBlocks;
    this.#openBlocks = blocks.slice(numBlocks);
  }

  #showUnrendered() {
    const text = this.#source.slice(this.#numRendered);
    const block = lastBlock(this.#rest.parentNode ? this.#rest.previousElementSibling : this.node.lastElementChild);
    const split = !block ? 0 : text.search(block.matches("pre") ? /\n[ \t]*(?:```|~~~)|$/ : /[\r\n]|$/);
    place(this.#continuation, block, text.slice(0, split));
    place(this.#rest, this.node, text.slice(split).replace(/^\s*\n/, ""));
  }
}

/** The paragraph, heading or unclosed code with which `node` ends, if any. */
function lastBlock(node) {
  while (node?.matches("ul, ol, li, blockquote, .code")) node = node.lastElementChild;
  return node?.matches("p, h2, h3, h4, h5, h6, pre.open") ? node : null;
}

function place(holder, parent, text) {
  if (!text.trim()) return holder.remove();
  holder.textContent = text;
  if (holder.parentNode !== parent) parent.append(holder);
}
