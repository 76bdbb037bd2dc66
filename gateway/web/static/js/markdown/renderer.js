// Has the server render Markdown: one request at a time, for all the texts that wait.

import { call } from "../api.js";

const MAX_TEXTS = 32; // as in renderer.py
const MAX_CHARACTERS = 2 ** 20;
const LEAST_PAUSE_MS = 150;
// The server's cores are the model's. After a request, rest this many times as long as it computed.
const REST_FACTOR = 30;
const LONGEST_PAUSE_MS = 3000;
const TIMEOUT_MS = 30_000;

const waiting = new Set();
let isRunning = false;

/** When its turn comes, `stream.nextText()` is rendered, and `stream.take` gets the result, or null to leave it plain. */
export function renderSoon(stream) {
  waiting.add(stream);
  if (!isRunning) run();
}

async function run() {
  isRunning = true;
  await null; // a conversation's other messages join this request
  while (waiting.size) {
    const pause = await renderSome();
    await new Promise((resolve) => setTimeout(resolve, Math.min(pause, LONGEST_PAUSE_MS)));
  }
  isRunning = false;
}

/** Returns how long to rest. The newest texts go first, since they are in sight. */
async function renderSome() {
  const streams = [...waiting].slice(-MAX_TEXTS);
  for (const stream of streams) waiting.delete(stream);
  const texts = streams.map((stream) => stream.nextText());
  const body = { texts: texts.map((text) => (text.length > MAX_CHARACTERS ? "" : text)) };
  const renderings = await call("POST", "markdown", body, AbortSignal.timeout(TIMEOUT_MS)).catch((error) => error);
  if (renderings instanceof Error) {
    if (renderings.status !== 413) for (const stream of streams) if (stream.node.isConnected) waiting.add(stream);
    return LONGEST_PAUSE_MS;
  }
  streams.forEach((stream, index) => stream.take(texts[index], body.texts[index] ? renderings[index] : null));
  const cpuMs = 1000 * renderings.reduce((sum, rendering) => sum + (rendering?.cpu_seconds ?? 0), 0);
  const isGrowing = streams.some((stream) => stream.isGrowing);
  return isGrowing ? Math.max(LEAST_PAUSE_MS, REST_FACTOR * cpuMs) : 0;
}
