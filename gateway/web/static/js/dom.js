// The only way in which the page makes elements. A string child is always text.

const FOLLOW_PIXELS = 60;

export const byId = (id) => document.getElementById(id);

export const hasKeyboard = () => matchMedia("(hover: hover)").matches;

/** `attributes` may hold listeners, as in `onclick`. Children that are null or false are left out. */
export function element(tag, attributes = {}, children = []) {
  const node = document.createElement(tag);
  // Children first: with dir="auto", the browser searches all of them again for each one that is added.
  for (const child of [children].flat()) if (child) node.append(child);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null) node.setAttribute(name, value);
  }
  return node;
}

/** Leaves unchanged text alone, so that a screen reader does not announce it again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Keeps the end of `scroller`, if there is one, in sight through a change, unless the reader has scrolled up. */
export function following(scroller, change) {
  const wasAtEnd = scroller && scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;
  change();
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("class", "icon");
  svg.setAttribute("aria-hidden", "true");
  use.setAttribute("href", `#icon-${name}`);
  svg.append(use);
  return svg;
}

export function iconButton(name, label, onclick) {
  return element("button", { class: "icon-button", type: "button", "aria-label": label, title: label, onclick }, icon(name));
}

/** `text` may be a function, for a text that grows. */
export function copyButton(label, text) {
  const button = iconButton("copy", label, async () => {
    await copy(typeof text === "function" ? text() : text);
    button.replaceChildren(icon("done"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  });
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Over plain HTTP from another machine, there is no clipboard object.
    const focused = document.activeElement;
    const holder = document.body.appendChild(element("textarea", { class: "unseen" }, text));
    holder.select();
    document.execCommand("copy");
    holder.remove();
    focused.focus();
  }
}
