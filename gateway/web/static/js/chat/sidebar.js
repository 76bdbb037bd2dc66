// The list of conversations.

import { askForTitle, confirmDeletion } from "../dialogs.js";
import { byId, element, iconButton, setText } from "../dom.js";
import { moment } from "../format.js";

const TYPING_PAUSE_MS = 200;
const START_LENGTH = 30; // of a title: what is sure to fit in a row that is cut short

// Rows are kept and moved only when they must be, so that the focus stays in them.
const rows = new WeakMap();

const startOf = ({ title }) => title.slice(0, START_LENGTH);

export function connectSidebar(library) {
  let timer = null;
  byId("search").oninput = ({ target }) => {
    clearTimeout(timer);
    timer = setTimeout(() => library.search(target.value), TYPING_PAUSE_MS);
  };
  byId("more-chats").onclick = () => library.list({ older: true });
}

export function showChats(library, current) {
  const list = byId("chats");
  const { chats, words } = library;
  const numAlike = new Map();
  for (const start of chats.map(startOf)) numAlike.set(start, (numAlike.get(start) ?? 0) + 1);
  chats.forEach((chat, index) => {
    if (!rows.has(chat)) rows.set(chat, makeRow(library, chat));
    const row = rows.get(chat);
    fillRow(row, chat, library.excerpts.get(chat) ?? "");
    row.firstChild.ariaCurrent = chat === current ? "page" : null;
    row.classList.toggle("whole", Boolean(words) || chat === current || numAlike.get(startOf(chat)) > 1);
    if (list.children[index] !== row) list.insertBefore(row, list.children[index] ?? null);
  });
  while (list.children.length > chats.length) list.lastChild.remove();
  byId("more-chats").hidden = !library.olderThan;
  setText(byId("store-note"), library.note || (chats.length ? "" : words ? "None has those words." : "None yet."));
}

function makeRow(library, chat) {
  return element("li", {}, [
    element("a", { dir: "auto" }),
    element("p", { class: "muted", dir: "auto" }),
    element("time", { class: "muted" }),
    iconButton("edit", "Rename", async () => {
      const title = await askForTitle(chat.title);
      if (title) library.rename(chat, title);
    }),
    iconButton("delete", "Delete", async () => {
      if (await confirmDeletion(chat.title)) library.delete(chat);
    }),
  ]);
}

function fillRow(row, chat, excerpt) {
  const [link, found, time, rename, remove] = row.children;
  const title = chat.title || "Untitled";
  const date = new Date(1000 * chat.updatedAt);
  setText(link, title);
  setText(found, excerpt);
  setText(time, moment(date));
  Object.assign(link, { href: `#${chat.address}`, title });
  time.dateTime = date.toISOString();
  rename.ariaLabel = `Rename ${title}`;
  remove.ariaLabel = `Delete ${title}`;
}
