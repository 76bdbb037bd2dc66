// Problems that belong to no message. Each has a subject, and is shown until that is put right or it is dismissed.

import { byId, element } from "./dom.js";

const rows = new Map();

/** `subject` is any value. `retry`, if there is one, gets a button. */
export function alertUser(subject, text, retry = null) {
  const row = element("div", {}, [
    element("span", {}, text),
    retry && element("button", { onclick: retry }, "Retry"),
    element("button", { onclick: () => clearAlert(subject) }, "Dismiss"),
  ]);
  clearAlert(subject);
  rows.set(subject, row);
  byId("alert").hidden = false;
  byId("alert").append(row);
}

export function clearAlert(subject) {
  rows.get(subject)?.remove();
  rows.delete(subject);
  byId("alert").hidden = !rows.size;
}
