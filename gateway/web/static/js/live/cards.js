// The live view's figures.

import { byId, element } from "../dom.js";
import { bytes, count, percent, rate, seconds } from "../format.js";
import { figureRow, gauge, note } from "./widgets.js";

const PARTS = { attention: "Attention", experts: "Routed experts", hand_off: "Hand-off to workers", other: "Everything else" };
const TIERS = { host: "Host cache", disk: "Disk cache" };
const MAPPED = { experts: "The routed experts are read from their files.", all: "The CPU's weights are read from their files." };

export function showCards(status, tokensPerSecond) {
  fill("speeds", speeds(status, tokensPerSecond));
  fill("queue", queue(status));
  fill("step", step(status));
  fill("placement", status.layout ? placement(status.layout) : [note("Known once the model has loaded.")]);
}

/** A card that has not changed is left alone, so that its text can be selected and read out. */
function fill(id, children) {
  const card = element("div", { id }, children);
  if (!card.isEqualNode(byId(id))) byId(id).replaceWith(card);
}

function speeds({ last_reply: last }, tokensPerSecond) {
  const figures = {
    now: rate(tokensPerSecond),
    decode: rate(last?.decode_tokens_per_second),
    prefill: rate(last?.prefill_tokens_per_second),
    "first token": seconds(last?.first_token_seconds),
  };
  return [figureRow(figures), note("In tokens per second: of all requests now, then of the last reply.")];
}

function queue({ running, waiting, totals, kv_usage: usage, layout, tiers, context_length: context, expert_cache_hit_rate: hitRate }) {
  const figures = {
    running: count(running),
    waiting: count(waiting),
    "tokens made": count(totals.generated),
    "cache hits": totals.prompt ? percent(totals.cached / totals.prompt) : "–",
  };
  if (!layout) return [figureRow(figures)];
  const pool = gauge("KV pool", `requests hold ${count(usage * layout.pool_tokens)} of ${count(layout.pool_tokens)} tokens`, usage);
  const lower = tiers.map(({ name, used_bytes: used, capacity_bytes: capacity }) =>
    used == null
      ? gauge(TIERS[name], `${bytes(capacity)}, measured at the next request`)
      : gauge(TIERS[name], `${bytes(used)} of ${bytes(capacity)}`, capacity ? used / capacity : 0),
  );
  const experts = hitRate != null && gauge("Expert cache hit rate", `${percent(hitRate)} found on a GPU`, hitRate);
  const remark = `A request may have ${count(context)} tokens.${tiers.length ? "" : " There is no host or disk cache."}`;
  return [figureRow(figures), pool, ...lower, experts, note(remark)];
}

function step({ step_seconds: parts, expert_bytes_per_second: bandwidth }) {
  if (!parts) return [note("No step has run yet.")];
  const total = Object.values(parts).reduce((sum, part) => sum + part);
  const shareOf = (part) => (total ? part / total : 0);
  const bars = Object.entries(parts).map(([name, part]) =>
    gauge(PARTS[name], `${seconds(part)} · ${percent(shareOf(part))}`, shareOf(part)),
  );
  const figures = { "a whole step": seconds(total), ...(bandwidth && { "reading the experts": `${bytes(bandwidth)}/s` }) };
  return [figureRow(figures), ...bars, note("The mean of the last few seconds of work.")];
}

function placement({ weights, backend, threads, expert_workers: workers, mmap }) {
  const devices = Object.keys(weights).sort();
  const roles = [...new Set(devices.flatMap((device) => Object.keys(weights[device])))];
  const heading = (device) => element("th", { scope: "col" }, device === "cpu" ? "CPU" : device);
  const row = (role) =>
    element("tr", {}, [
      element("th", { scope: "row" }, role),
      ...devices.map((device) => element("td", {}, weights[device][role] ? bytes(weights[device][role]) : "–")),
    ]);
  const head = element("tr", {}, [element("th", { scope: "col", class: "muted" }, "Weights, as stored"), ...devices.map(heading)]);
  const table = element("table", {}, [element("thead", {}, head), element("tbody", {}, roles.map(row))]);
  const summary = `Backend: ${backend}. CPU threads: ${threads}. Expert workers: ${workers || "none"}. ${MAPPED[mmap] ?? ""}`;
  return [element("div", { class: "table" }, table), note(summary)];
}
