// Tokens per second, from the server's running total, and their line over the last two minutes.

import { setText } from "../dom.js";
import { count } from "../format.js";

const SECONDS = 120; // the drawing is one unit wide for each
const HEIGHT = 40;
const SHORTEST_INTERVAL = 0.5;

/** The next of 2, 5, 10, 20, 50 and so on. */
function roundAbove(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [2, 5, 10].find((step) => unit * step > value);
}

export class Throughput {
  #svg;
  #topLabel;
  #last = null;
  #points = [];

  constructor(svg, topLabel) {
    this.#svg = svg;
    this.#topLabel = topLabel;
  }

  /** Returns the present rate, once there is one. */
  add(clock, total) {
    const elapsed = clock - this.#last?.clock;
    const isContinuous = elapsed >= 0 && elapsed < SECONDS && total >= this.#last.total; // not after a restart
    if (!isContinuous) this.#points = [];
    else if (elapsed < SHORTEST_INTERVAL) return this.#points.at(-1)?.rate;
    else this.#points.push({ clock, rate: (total - this.#last.total) / elapsed });
    this.#last = { clock, total };
    this.#points = this.#points.filter((point) => clock - point.clock <= SECONDS);
    this.#draw(clock);
    return this.#points.at(-1)?.rate;
  }

  #draw(now) {
    const top = roundAbove(Math.max(1, ...this.#points.map(({ rate }) => rate)));
    setText(this.#topLabel, count(top));
    const line = this.#points.map(({ clock, rate }) => [SECONDS - (now - clock), HEIGHT * (1 - rate / top)]);
    const area = line.length ? [[line[0][0], HEIGHT], ...line, [SECONDS, HEIGHT]] : [];
    this.#svg.querySelector("polyline").setAttribute("points", line.join(" "));
    this.#svg.querySelector("polygon").setAttribute("points", area.join(" "));
  }
}
