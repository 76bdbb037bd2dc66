// The saves of a page that is being left. A browser may drop such a request, and sends none that is over 64 KB, so each
// also waits in the browser's storage until a later page has seen it arrive. Only a page whose key has the same name
// delivers it.

import { call, isMissing, noteOwner, owner } from "../api.js";
import { attempt } from "../preferences.js";

// Servers below one proxy share an origin, and with it the storage.
const PREFIX = `ktserve.outbox.v1 ${new URL("..", location).pathname} `;

const isNeverAccepted = (error) => [400, 413].includes(error.status) || isMissing(error);

let delivering = null;

export function sendOnLeaving({ path, body }) {
  attempt(() => localStorage.setItem(PREFIX + body.messages.at(-1).id, JSON.stringify({ path, body, owner })));
  call("POST", path, body).catch(() => {});
}

/** Resolves when each save has been tried, the oldest first. One that fails waits for the next time. */
export function deliverOutbox() {
  return (delivering ??= deliverAll().finally(() => (delivering = null)));
}

async function deliverAll() {
  const keys = attempt(() => Object.keys(localStorage)) ?? [];
  for (const key of keys.filter((key) => key.startsWith(PREFIX)).sort()) {
    const request = attempt(() => JSON.parse(localStorage.getItem(key)));
    try {
      if (request && !(await isOurs(request))) continue;
      if (request) await deliver(request);
    } catch (error) {
      if (!isNeverAccepted(error)) continue;
    }
    attempt(() => localStorage.removeItem(key));
  }
}

/** A page that had not learnt its owner yet, or an older version's, left none. */
async function isOurs(request) {
  if (typeof request.owner !== "string") return true;
  if (owner === null) noteOwner(await call("GET", "conversations?limit=1"));
  return request.owner === owner;
}

/** If the conversation has gone on elsewhere, the messages are added to its end and replace nothing. */
async function deliver({ path, body }) {
  await call("POST", path, body).catch((error) => {
    if (error.status !== 409) throw error;
    return call("POST", path, { ...body, keep: null });
  });
}
