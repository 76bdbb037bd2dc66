// Requests to the server. Addresses are relative, so that the page works below a proxy's prefix.

import { askForKey } from "./dialogs.js";
import { apiKey } from "./preferences.js";

// A request that is to outlive the page may be 64 KB, and a character takes up to three bytes.
const KEEPALIVE_CHARACTERS = 20_000;

export class ApiError extends Error {
  /** Only the server gives a `code`. A proxy in its place may answer with any status. */
  constructor(message, status = 0, code = null) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

export const isMissing = ({ code }) => code === "not_found" || code === "store_disabled";

/** A header is bytes, and the server compares the key's UTF-8. */
const asHeader = (text) => String.fromCharCode(...new TextEncoder().encode(text));

/** The name of the key, to which the page's conversations belong. It is null until the server has told it. */
export let owner = null;
let changingKey = null; // all the requests that were refused share one question

export function noteOwner(listing) {
  owner = listing.owner ?? owner;
}

export async function learnOwner() {
  if (owner === null) noteOwner(await call("GET", "conversations?limit=1"));
}

function request(path, options) {
  const authorization = apiKey && { Authorization: `Bearer ${asHeader(apiKey)}` };
  const headers = { "Content-Type": "application/json", ...authorization };
  return fetch(`../${path}`, { ...options, headers }).catch(({ name }) => {
    throw new ApiError(name === "TimeoutError" ? "The server does not answer." : "The server cannot be reached.");
  });
}

/** What the page holds must not be shown or saved under another name. So with such a key it starts afresh. */
async function changeKey() {
  let response;
  do {
    await askForKey();
    if (owner === null) return;
    response = await request("conversations?limit=1").catch(() => null);
  } while (response?.status === 401);
  if ((await response?.json().catch(() => null))?.owner === owner) return;
  history.replaceState(null, "", "#new");
  location.reload();
  await new Promise(() => {}); // the requests that wait are never sent
}

async function send(method, path, body, signal, timeoutMs) {
  const content = body && JSON.stringify(body);
  const keepalive = Boolean(content) && !signal && content.length < KEEPALIVE_CHARACTERS;
  for (;;) {
    if (changingKey) await changingKey;
    const key = apiKey;
    const ending = timeoutMs ? AbortSignal.timeout(timeoutMs) : signal;
    const response = await request(path, { method, body: content, signal: ending, keepalive });
    if (response.ok) return response;
    if (response.status !== 401) {
      const failure = (await response.json().catch(() => null))?.error;
      throw new ApiError(failure?.message ?? `The server answered ${response.status}.`, response.status, failure?.code);
    }
    if (key === apiKey) changingKey ??= changeKey().finally(() => (changingKey = null));
  }
}

export async function call(method, path, body, signal) {
  return (await send(method, path, body, signal)).json();
}

/** The time in which the user is asked for a key does not count. */
export async function getWithin(timeoutMs, path) {
  return (await send("GET", path, undefined, undefined, timeoutMs)).json();
}

/** Yields each chunk of a reply. One that does not end properly is an error. */
export async function* streamChat(request, signal) {
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  const response = await send("POST", "v1/chat/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection was lost in mid-reply.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
}
