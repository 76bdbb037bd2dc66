// The questions that the page asks.

import { byId } from "./dom.js";
import { apiKey, forgetApiKey, preferences, savePreferences, setApiKey } from "./preferences.js";

/** Resolves to the form's fields, or to null if the dialog is cancelled. */
function ask(id, values = {}) {
  const dialog = byId(id);
  const form = dialog.querySelector("form");
  for (const [name, value] of Object.entries(values)) if (form.elements[name]) form.elements[name].value = value;
  for (const button of form.querySelectorAll("[data-close]")) button.onclick = () => dialog.close();
  dialog.showModal();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      resolve(Object.fromEntries(new FormData(form)));
      dialog.close();
    };
    // This event waits for the next frame, and by then the dialog may be asking anew.
    dialog.onclose = () => dialog.open || resolve(null);
  });
}

/** Nothing works without a key, so the question cannot be waved away. */
export async function askForKey() {
  byId("key-error").textContent = apiKey ? "The server did not accept that key." : "";
  let answer = null;
  while (!answer) answer = await ask("key-dialog", { key: "" });
  setApiKey(answer.key.trim(), Boolean(answer.remember));
}

export async function editSettings() {
  byId("forget-key").hidden = !apiKey;
  byId("forget-key").onclick = forgetApiKey;
  const before = { ...preferences }; // another tab may change them while the dialog is open
  const answer = await ask("settings-dialog", before);
  if (answer) savePreferences(Object.fromEntries(Object.entries(answer).filter(([name, value]) => value !== before[name])));
}

export async function askForTitle(title) {
  return (await ask("rename-dialog", { caption: title }))?.caption.trim();
}

export async function confirmDeletion(title) {
  byId("delete-title").textContent = title;
  return Boolean(await ask("delete-dialog"));
}
