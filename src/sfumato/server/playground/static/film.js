// A strip with a small picture of the canvas at each step.

import { element, shape } from "./dom.js";
import { band } from "./recording.js";

export class Film {
  #shots = []; // by frame; a commit has none
  #current = null;

  constructor(strip, seek) {
    Object.assign(this, { strip, seek });
  }

  clear() {
    this.#shots = [];
    this.strip.replaceChildren();
  }

  /** Takes the next frame. `tokens` are those to picture. */
  add(frame, tokens) {
    const index = this.#shots.length;
    if (frame.kind === "commit") return void this.#shots.push(null);
    const opens = frame.kind === "noise";
    const label = opens ? (frame.canvas ? `canvas ${frame.canvas + 1}` : "noise") : `${frame.step + 1}`;
    const shot = element("div", opens ? "shot opens" : "shot", mosaic(tokens), label);
    shot.addEventListener("click", () => this.seek(index));
    this.#shots.push(this.strip.appendChild(shot));
  }

  mark(index) {
    this.#current?.classList.remove("current");
    const shot = (this.#current = this.#shots.slice(0, index + 1).findLast(Boolean));
    shot?.classList.add("current");
    if (!shot) return;
    const { scrollLeft, clientWidth } = this.strip;
    const least = shot.offsetLeft + 2 * shot.offsetWidth - clientWidth;
    this.strip.scrollLeft = Math.max(least, Math.min(scrollLeft, shot.offsetLeft - shot.offsetWidth));
  }
}

/** A square for each token, and one path for each colour. A missing token leaves a gap. */
function mosaic(tokens) {
  const side = Math.ceil(Math.sqrt(tokens.length));
  const outlines = new Map();
  for (const [at, token] of tokens.entries()) {
    if (!token) continue;
    const colour = band(token.confidence);
    outlines.set(colour, `${outlines.get(colour) ?? ""}M${at % side} ${Math.floor(at / side)}h.86v.86h-.86z`);
  }
  const paths = [...outlines].map(([colour, outline]) => shape("path", { d: outline, "data-band": colour }));
  return shape("svg", { viewBox: `0 0 ${side} ${side}` }, ...paths);
}
