// Joins the parts. The address's fragment says what is shown: #live, a conversation's id, or else a new chat.

import { Library } from "./chat/library.js";
import { showChats } from "./chat/sidebar.js";
import { ChatView } from "./chat/view.js";
import { editSettings } from "./dialogs.js";
import { alertUser, byId } from "./dom.js";
import { StatusWatcher } from "./live/status.js";
import { models } from "./models.js";
import { applyTheme, preferences, savePreferences } from "./preferences.js";

const library = new Library(refresh);
const view = new ChatView();
const watcher = new StatusWatcher(() => library.list());

let shownHash = null; // differs from the address's while the next conversation is fetched

const isLive = () => location.hash === "#live";

function refresh() {
  const chat = isLive() ? null : view.chat;
  if (chat?.messages.length && location.hash === shownHash) {
    shownHash = `#${chat.address}`;
    history.replaceState(null, "", shownHash);
  }
  document.title = `${chat?.title || (isLive() ? "Live view" : "New chat")} · ktserve`;
  showChats(library, chat, (deleted) => deleted === view.chat && !isLive() && (location.hash = "new"));
  view.update();
}

async function navigate() {
  const { hash } = location;
  const chat = isLive() ? null : await library.open(hash.slice(1)).catch((error) => {
    alertUser(`That conversation cannot be opened. ${error.message}`);
    return library.blank();
  });
  if (hash !== location.hash) return; // the user has moved on meanwhile
  shownHash = hash;
  setDrawer(false);
  byId("live-view").hidden = !isLive();
  byId("chat-view").hidden = isLive();
  byId("live-link").ariaCurrent = isLive() ? "page" : null;
  if (chat) view.show(chat);
  watcher.poll();
  refresh();
}

function setDrawer(isOpen) {
  const wasOpen = document.body.classList.contains("drawer-open");
  document.body.classList.toggle("drawer-open", isOpen);
  byId("main").inert = isOpen;
  byId("menu").ariaExpanded = isOpen;
  if (isOpen !== wasOpen) byId(isOpen ? "new-chat" : "menu").focus();
}

function onKey(event) {
  if (event.key !== "Escape" || event.isComposing || document.querySelector("dialog[open]")) return;
  if (byId("main").inert) setDrawer(false);
  else if (!isLive()) view.chat?.stop();
}

/** Another tab may have changed things. */
async function catchUp() {
  if (document.hidden) return;
  watcher.poll();
  await library.list();
  await view.chat?.load().catch(() => {});
}

applyTheme();
models.show(preferences.model);
byId("model-choice").addEventListener("change", ({ target }) => {
  savePreferences({ model: target.value });
  models.show(target.value);
  watcher.poll();
});
byId("menu").onclick = () => setDrawer(true);
byId("scrim").onclick = () => setDrawer(false);
byId("sidebar").onclick = (event) => {
  if (event.target.closest("a")?.hash === location.hash) navigate(); // there will be no hashchange
};
byId("open-settings").onclick = editSettings;
byId("more-chats").onclick = () => library.list({ older: true });
matchMedia("(max-width: 48rem)").onchange = () => setDrawer(false);
addEventListener("keydown", onKey);
addEventListener("hashchange", navigate);
addEventListener("pagehide", () => library.leave());
document.addEventListener("visibilitychange", catchUp);
navigate();
