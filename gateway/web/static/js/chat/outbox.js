// The saves of a page that is being left. A browser may drop such a request, and sends none that is over 64 KB, so each
// also waits in the browser's storage until a later page has seen it arrive. Only a page whose key has the same name
// delivers it. A save names its images, whose data waits in the image store.

import { call, isMissing, learnOwner, owner } from "../api.js";
import { attempt, SERVER_PATH } from "../preferences.js";
import { newId } from "./ids.js";
import { uploadImage } from "./image-store.js";

const PREFIX = `ktserve.outbox.v1 ${SERVER_PATH} `;

const isNeverAccepted = (error) => [400, 413].includes(error.status) || isMissing(error);

let delivering = null;

export function sendOnLeaving({ path, body, images }) {
  attempt(() => localStorage.setItem(PREFIX + newId("save"), JSON.stringify({ path, body, images, owner })));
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
  await learnOwner();
  return request.owner === owner;
}

/** Messages that do not fit where they were written, as with an older page's `keep`, are added to the end. */
async function deliver({ path, body, images = [] }) {
  const chat = await call("POST", path, body).catch((error) => {
    if (error.status !== 409) throw error;
    const messages = body.messages.map((message) => ({ ...message, parent: null }));
    return call("POST", path, { ...body, messages, keep: null, current: null });
  });
  for (const id of images) await uploadImage(id, chat.id);
}
