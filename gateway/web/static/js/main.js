// Joins the parts. The address's fragment says what is shown: #live, a conversation's id, or else a new chat.

import { alertUser, clearAlert } from "./alerts.js";
import { sweepImages } from "./chat/image-store.js";
import { Library } from "./chat/library.js";
import { connectSidebar, showChats } from "./chat/sidebar.js";
import { ChatView } from "./chat/view.js";
import { dropStrayClick } from "./clicks.js";
import { editSettings } from "./dialogs.js";
import { byId } from "./dom.js";
import { StatusWatcher } from "./live/status.js";
import { models } from "./models.js";
import { applyTheme, followOtherTabs, preferences, savePreferences } from "./preferences.js";

const library = new Library({ onChange: refresh, onGone: leaveChat });
const view = new ChatView();
const watcher = new StatusWatcher(() => library.list());

let shownHash = null; // differs from the address's while the next conversation is fetched

const isLive = () => location.hash === "#live";

function refresh() {
  const chat = isLive() ? null : view.chat;
  if (chat && !chat.isBlank && location.hash === shownHash) {
    shownHash = `#${chat.address}`;
    history.replaceState(null, "", shownHash);
  }
  document.title = `${chat?.title || (isLive() ? "Live view" : "New chat")} · ktserve`;
  if (chat) showModel(chat.model);
  showChats(library, chat);
  view.update();
}

function leaveChat(gone) {
  if (gone === view.chat && !isLive() && location.hash === shownHash) location.hash = "new";
}

function showModel(name) {
  const before = models.shown;
  models.show(name);
  if (models.shown !== before) watcher.poll();
}

function chooseModel(model) {
  savePreferences({ model });
  if (isLive()) showModel(model);
  else view.chat?.chooseModel(model);
}

async function navigate() {
  const { hash } = location;
  clearAlert("opening");
  const chat = isLive() ? null : await library.open(hash.slice(1)).catch((error) => {
    alertUser("opening", `That conversation cannot be opened. ${error.message}`, navigate);
    return library.blank();
  });
  if (hash !== location.hash) return; // the user has moved on meanwhile
  shownHash = hash;
  setDrawer(false);
  byId("live-view").hidden = !isLive();
  byId("chat-view").hidden = isLive();
  byId("live-link").ariaCurrent = isLive() ? "page" : null;
  if (chat) view.show((library.shown = chat));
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
  else if (!isLive() && event.target !== byId("search")) view.chat?.stop();
}

function onReturn() {
  if (document.hidden) return;
  followOtherTabs();
  watcher.poll();
  library.catchUp();
}

applyTheme();
models.show(preferences.model);
models.onChange = refresh;
connectSidebar(library);
byId("model-choice").onchange = ({ target }) => chooseModel(target.value);
byId("menu").onclick = () => setDrawer(true);
byId("scrim").onclick = () => setDrawer(false);
byId("sidebar").onclick = (event) => {
  if (event.target.closest("a")?.hash === location.hash) navigate(); // there will be no hashchange
};
byId("open-settings").onclick = editSettings;
matchMedia("(max-width: 48rem)").onchange = () => setDrawer(false);
addEventListener("click", dropStrayClick, { capture: true });
addEventListener("storage", followOtherTabs);
addEventListener("online", () => library.retrySaves());
addEventListener("keydown", onKey);
addEventListener("hashchange", navigate);
addEventListener("pagehide", () => library.leave());
document.addEventListener("visibilitychange", onReturn);
navigate();
sweepImages();
