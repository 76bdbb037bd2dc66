// Asks the server how it is doing while the page is in sight, and shows what every view has: its state and its loading.

import { call } from "../api.js";
import { byId, element, setText } from "../dom.js";
import { preferences, savePreferences } from "../preferences.js";
import { showCards } from "./cards.js";
import { HeatMap } from "./heat-map.js";
import { Throughput } from "./throughput.js";
import { gauge } from "./widgets.js";

const BUSY_MS = 1000;
const CALM_MS = 4000;

export class StatusWatcher {
  #onConnected;
  #isConnected = false;
  #timer = null;
  #asking = null;
  #throughput = new Throughput(byId("throughput"));
  #heatMap = new HeatMap(byId("heat-map"), byId("heat-reading"), byId("heat-scale"));

  constructor(onConnected) {
    this.#onConnected = onConnected;
    byId("model-choice").onchange = ({ target }) => this.#choose(target.value);
  }

  #choose(model) {
    savePreferences({ model });
    this.#throughput = new Throughput(byId("throughput"));
    return this.poll();
  }

  async poll() {
    clearTimeout(this.#timer);
    const isLive = !byId("live-view").hidden;
    const query = [isLive && "experts", preferences.model && `model=${encodeURIComponent(preferences.model)}`];
    const asking = (this.#asking = call("GET", ["status", query.filter(Boolean).join("&")].filter(Boolean).join("?")));
    const status = await asking.catch((error) => ({ failure: error.message, code: error.code }));
    if (asking !== this.#asking) return; // a later poll has taken over
    if (status.code === "model_not_found") return this.#choose(""); // the server no longer has the one last chosen
    if (!document.hidden) this.#timer = setTimeout(() => this.poll(), isLive || status.outage ? BUSY_MS : CALM_MS);
    if (!status.failure && !this.#isConnected) this.#onConnected();
    this.#isConnected = !status.failure;
    showState(status);
    if (status.failure) return;
    showModels(status);
    const tokensPerSecond = this.#throughput.add(status.clock, status.totals.generated);
    if (isLive) {
      showCards(status, tokensPerSecond);
      this.#heatMap.show(status.experts, status.layout);
    }
  }
}

function showModels({ model, models }) {
  const choice = byId("model-choice");
  setText(byId("model"), model);
  byId("model").hidden = models.length > 1;
  choice.hidden = models.length === 1;
  // Replacing the options would close the list under the user's hand.
  if (JSON.stringify([...choice.options].map(({ value }) => value)) !== JSON.stringify(models)) {
    choice.replaceChildren(...models.map((name) => new Option(name, name)));
  }
  if (choice.value !== model) choice.value = model;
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
