// What this browser remembers. If it refuses storage, that lasts until the page is reloaded.

const PREFERENCES = "ktserve.preferences.v1";
const KEY = "ktserve.key.v1";

export function attempt(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

export const preferences = {
  model: "", // of a server with several; empty for the first
  system: "",
  temperature: "",
  maxTokens: "",
  theme: "",
  ...attempt(() => JSON.parse(localStorage.getItem(PREFERENCES))),
};

export function savePreferences(changes) {
  Object.assign(preferences, changes);
  attempt(() => localStorage.setItem(PREFERENCES, JSON.stringify(preferences)));
  applyTheme();
}

export function applyTheme() {
  document.documentElement.dataset.theme = preferences.theme;
}

export let apiKey = attempt(() => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY)) ?? "";

/** Unless it is to be remembered, the key goes with the tab. */
export function setApiKey(key, remember = false) {
  apiKey = key;
  attempt(() => {
    sessionStorage.removeItem(KEY);
    localStorage.removeItem(KEY);
    if (key) (remember ? localStorage : sessionStorage).setItem(KEY, key);
  });
}
