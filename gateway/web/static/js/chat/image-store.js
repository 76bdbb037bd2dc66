// Where an image's data URL is. Messages, drafts and the outbox hold only its id, which keeps them small. The data waits
// in IndexedDB from when it is attached until the server has it, so that a reload in between does not lose it.

import { call, isMissing } from "../api.js";
import { attempt } from "../preferences.js";
import { newId, timeOf } from "./ids.js";

const ABANDONED_AFTER_MS = 3_600_000;

const urls = new Map(); // of the images that this tab has used
let opening = null;

function openDatabase() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("ktserve.images", 1);
    request.onupgradeneeded = () => request.result.createObjectStore("waiting");
    request.onsuccess = () => resolve(request.result);
    request.onerror = reject;
  });
}

/** Resolves to the result of the request that `act` makes, or to null if the browser refuses storage. */
async function inDatabase(mode, act) {
  try {
    const transaction = (await (opening ??= openDatabase())).transaction("waiting", mode);
    const request = act(transaction.objectStore("waiting"));
    await new Promise((oncomplete, onabort) => Object.assign(transaction, { oncomplete, onabort }));
    return request.result;
  } catch {
    return null;
  }
}

const localUrl = async (id) => urls.get(id) ?? (await inDatabase("readonly", (waiting) => waiting.get(id)));
const stopKeeping = (id) => inDatabase("readwrite", (waiting) => waiting.delete(id));

/** Resolves to the new image's id. */
export async function keepImage(url) {
  const id = newId("img");
  urls.set(id, url);
  await inDatabase("readwrite", (waiting) => waiting.put(url, id));
  return id;
}

/** Resolves to null if neither this browser nor the conversation has it. */
export async function imageUrl(id, chatId) {
  let url = await localUrl(id);
  try {
    if (!url && chatId) ({ url } = await call("GET", `conversations/${chatId}/images/${id}`));
  } catch (error) {
    if (!isMissing(error)) throw error;
  }
  if (url) urls.set(id, url);
  return url ?? null;
}

export async function uploadImage(id, chatId) {
  const url = await localUrl(id);
  if (!url) return; // another tab has uploaded it
  await call("POST", `conversations/${chatId}/images`, { id, url });
  await stopKeeping(id);
}

/** Erases those that no draft or unsent save names. Another tab may be about to name a recent one. */
export async function sweepImages() {
  const ids = (await inDatabase("readonly", (waiting) => waiting.getAllKeys())) ?? [];
  const entries = attempt(() => [...Object.values(localStorage), ...Object.values(sessionStorage)]) ?? [];
  const isAbandoned = (id) => Date.now() - timeOf(id) > ABANDONED_AFTER_MS && !entries.some((text) => text.includes(id));
  await Promise.all(ids.filter(isAbandoned).map(stopKeeping));
}
