// Draws the server's trees, in which a node is a string or [tag, attributes, children].

import { copyButton } from "../dom.js";

const MATHML = "http://www.w3.org/1998/Math/MathML";
const LINK = { target: "_blank", rel: "noopener noreferrer nofollow" };

/** Makes `parent`'s children from `first` on show `trees` in place of `old`, and keeps each node that can stay.
 * A button that was made anew between a press and its release would lose the click, and new text a selection. */
export function redraw(parent, old, trees, first = 0) {
  const nodes = [...parent.childNodes].slice(first, first + old.length);
  const end = parent.childNodes[first + old.length] ?? null;
  trees.forEach((tree, index) => {
    const [was, node] = [old[index], nodes[index]];
    if (!node) parent.insertBefore(build(tree), end);
    else if (typeof tree === "string" && typeof was === "string" && tree.startsWith(was)) node.appendData(tree.slice(was.length));
    else if (!isSameElement(was, tree)) node.replaceWith(build(tree));
    else redraw(node, was[2], tree[2]);
  });
  for (const node of nodes.slice(trees.length)) node.remove();
}

function isSameElement(one, other) {
  return Array.isArray(one) && Array.isArray(other) && JSON.stringify(one.slice(0, 2)) === JSON.stringify(other.slice(0, 2));
}

function build(tree) {
  if (typeof tree === "string") return document.createTextNode(tree);
  const [tag, attributes, children] = tree;
  if (tag === "copy-button") return codeButton();
  const node = tag.startsWith("m") ? document.createElementNS(MATHML, tag) : document.createElement(tag);
  // Children first: with dir="auto", the browser searches all of them again for each one that is added.
  for (const child of children) node.append(build(child));
  for (const [name, value] of Object.entries(tag === "a" ? { ...attributes, ...LINK, title: attributes.href } : attributes)) {
    if (name === "style") node.style.cssText = value; // the page's policy refuses it as an attribute
    else node.setAttribute(name, value);
  }
  return node;
}

function codeButton() {
  const button = copyButton("Copy code", () => button.closest(".code").querySelector("pre").textContent);
  // The thread scrolls as the reply grows, which may carry the button away from under the pointer.
  button.onpointerdown = ({ pointerId }) => button.setPointerCapture(pointerId);
  return button;
}
