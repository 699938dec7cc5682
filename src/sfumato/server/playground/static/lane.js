// One mode in the race, as it stood at some moment.

import { CanvasView } from "./canvas.js";
import { counted, duration, number, template } from "./dom.js";

export class Lane {
  recording = null;
  queued = false; // the race is on, so its turn will come
  #drawn = null;

  constructor(lanes, mode, inspector) {
    this.mode = mode;
    this.root = lanes.appendChild(template("lane").firstElementChild);
    this.root.classList.add(mode);
    this.root.querySelector("h3").textContent = mode;
    this.canvas = new CanvasView(this.root.querySelector(".canvas"), inspector);
  }

  /** In seconds from the end of prefill. */
  get length() {
    return this.recording?.frames.at(-1)?.at ?? 0;
  }

  show(seconds) {
    const { recording } = this;
    // A canvas's noise arrives with its first step, but was there from the moment that the frame before it ended.
    const began = (one, index) => (one.kind === "noise" ? (recording.frames[index - 1]?.at ?? 0) : one.at);
    const frame = recording?.frames.findLast((one, index) => began(one, index) <= seconds);
    const reply = recording?.endsWith(frame) ? recording.reply : null;
    const elapsed = Math.min(seconds, this.length);
    const tokens = frame?.settled ?? 0;
    const whole = recording?.reply?.tokens ?? recording?.request.max_tokens;
    const facts = [counted(tokens, "token"), duration(elapsed)];
    if (reply) facts.push(counted(reply.forward_passes, "pass", "passes"));
    if (recording?.broken) facts.push("stopped");

    this.root.querySelector(".speed b").textContent = number(reply?.tokens_per_second ?? (tokens && tokens / elapsed));
    const idle = this.queued ? "waiting" : "not run";
    this.root.querySelector(".tally").textContent = recording ? facts.join(" · ") : idle;
    this.root.querySelector("progress").value = tokens && tokens / whole;
    if ((reply ?? frame) !== this.#drawn) this.canvas.show(frame ? recording.tokensAt(frame) : []);
    this.#drawn = reply ?? frame;
  }
}
