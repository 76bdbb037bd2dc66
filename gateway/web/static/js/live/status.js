// Asks the server how it is doing while the page is in sight, and shows what every view has: its state and its loading.

import { getWithin } from "../api.js";
import { byId, element, setText } from "../dom.js";
import { models } from "../models.js";
import { showCards } from "./cards.js";
import { HeatMap } from "./heat-map.js";
import { Throughput } from "./throughput.js";
import { gauge } from "./widgets.js";

const BUSY_MS = 1000;
const CALM_MS = 4000;
const TIMEOUT_MS = 5000; // a frozen server still takes connections

export class StatusWatcher {
  #onConnected;
  #isConnected = false;
  #timer = null;
  #asking = null;
  #model = null; // whose speeds are drawn
  #throughput = null;
  #heatMap = new HeatMap(byId("heat-map"), byId("heat-reading"), byId("heat-scale"));
  #shownAt = null; // when the live view's figures were last true

  constructor(onConnected) {
    this.#onConnected = onConnected;
  }

  async poll() {
    clearTimeout(this.#timer);
    const isLive = !byId("live-view").hidden;
    const query = [isLive && "experts", models.shown && `model=${encodeURIComponent(models.shown)}`];
    const path = ["status", query.filter(Boolean).join("&")].filter(Boolean).join("?");
    const asking = (this.#asking = getWithin(TIMEOUT_MS, path));
    const status = await asking.catch((error) => ({ failure: error.message, code: error.code }));
    if (asking !== this.#asking) return; // a later poll has taken over
    if (status.code === "model_not_found") {
      models.forget();
      return this.poll();
    }
    if (!document.hidden) this.#timer = setTimeout(() => this.poll(), isLive || status.outage ? BUSY_MS : CALM_MS);
    // While `ktserve run` downloads or converts, or with only encoders, the status names no model and has no figures.
    const isConnected = Boolean(status.model);
    if (isConnected && !this.#isConnected) this.#onConnected();
    this.#isConnected = isConnected;
    showState(status);
    if (isConnected) this.#showFigures(status, isLive);
    this.#showAge();
  }

  #showFigures(status, isLive) {
    models.learn(status);
    if (status.model !== this.#model) this.#throughput = new Throughput(byId("throughput"), byId("throughput-top"));
    this.#model = status.model;
    const tokensPerSecond = this.#throughput.add(status.clock, status.totals.generated);
    if (!isLive) return;
    showCards(status, tokensPerSecond);
    this.#heatMap.show(status.experts, status.layout);
    this.#shownAt = new Date();
  }

  #showAge() {
    byId("live-view").classList.toggle("stale", !this.#isConnected);
    byId("figures-age").hidden = this.#isConnected;
    const time = this.#shownAt?.toLocaleTimeString();
    setText(byId("figures-age"), time ? `These figures are not live. They are from ${time}.` : "No chat model has sent any figures.");
  }
}

function showState({ failure, outage, loading = [] }) {
  const state = failure ? "Offline" : !outage ? "Serving" : loading.length ? "Loading" : "Not ready";
  setText(byId("state"), (byId("state").dataset.state = state));
  byId("loading").hidden = state === "Serving";
  byId("loading").replaceChildren(
    element("p", {}, failure ?? `The model is not ready: ${outage}.`),
    ...loading.map(({ daemon, activity, share }) => gauge(daemon, activity, share, "progressbar")),
  );
}
