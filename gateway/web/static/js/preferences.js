// What this browser remembers, for all of its tabs. If it refuses storage, that lasts until the page is reloaded.

const PREFERENCES = "ktserve.preferences.v1";
const KEY = "ktserve.key.v1";
// When a key was last forgotten. A tab notes this beside its own key, so it finds out even if it was asleep at the time.
const FORGOTTEN_AT = "ktserve.key-forgotten.v1";

/** Servers below one proxy share an origin, and with it the storage. This tells their entries apart. */
export const SERVER_PATH = new URL("..", location).pathname;

export function attempt(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

const storedPreferences = () => attempt(() => JSON.parse(localStorage.getItem(PREFERENCES)));

export const preferences = {
  model: "", // the one last chosen, which a new chat starts with; empty for the server's first
  system: "",
  temperature: "",
  maxTokens: "",
  theme: "",
  ...storedPreferences(),
};

/** Only the changes are written, so that those of other tabs stay. */
export function savePreferences(changes) {
  Object.assign(preferences, changes);
  attempt(() => localStorage.setItem(PREFERENCES, JSON.stringify({ ...storedPreferences(), ...changes })));
  applyTheme();
}

/** Takes what other tabs have changed, but for the model, which would change under the user's eyes. */
export function followOtherTabs() {
  Object.assign(preferences, storedPreferences(), { model: preferences.model });
  applyTheme();
  if (apiKey && isForgotten()) location.reload();
}

export function applyTheme() {
  document.documentElement.dataset.theme = preferences.theme;
}

const forgottenAt = () => attempt(() => localStorage.getItem(FORGOTTEN_AT)) ?? "";
const isForgotten = () => attempt(() => (sessionStorage.getItem(FORGOTTEN_AT) ?? "") !== forgottenAt());

function loadApiKey() {
  if (isForgotten()) sessionStorage.removeItem(KEY);
  attempt(() => sessionStorage.setItem(FORGOTTEN_AT, forgottenAt()));
  return sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);
}

export let apiKey = attempt(loadApiKey) ?? "";

/** Unless it is to be remembered, the key goes with the tab. */
export function setApiKey(key, remember) {
  apiKey = key;
  attempt(() => {
    sessionStorage.removeItem(KEY);
    localStorage.removeItem(KEY);
    sessionStorage.setItem(FORGOTTEN_AT, forgottenAt());
    (remember ? localStorage : sessionStorage).setItem(KEY, key);
  });
}

/** In every tab. */
export function forgetApiKey() {
  attempt(() => {
    sessionStorage.removeItem(KEY);
    localStorage.removeItem(KEY);
    localStorage.setItem(FORGOTTEN_AT, Date.now());
  });
  location.reload();
}
