// Records a run and plays its frames, no faster than they can be watched.

import { events } from "./api.js";
import { counted, duration, wantsStillness } from "./dom.js";
import { Film } from "./film.js";
import { Recording } from "./recording.js";
import { figuresOf, notesOf, report } from "./report.js";
import { Transport } from "./transport.js";

const WAITING = "Waiting for the model";
const SPEEDS = [["Watchable", 1], ["Slow", 3], ["True speed", 0]];
const STEP = { shortest: 110, longest: 700, all: 9000 }; // milliseconds
const TOKEN = { longest: 30, all: 6000 };

export class Player {
  recording = null;
  #waited = 0;

  /** `draw(recording, frame)` gets nulls when there is no run. `pictured` chooses a frame's tokens for the film. */
  constructor(panel, draw, pictured = (recording, frame) => frame.tokens) {
    const { stage } = panel;
    Object.assign(this, { stage, draw, pictured, caption: stage.querySelector(".caption") });
    this.transport = new Transport(stage, SPEEDS, this);
    this.film = new Film(stage.querySelector(".film"), (index) => this.transport.seek(index));
    stage.addEventListener("playback", () => this.show());
    panel.attach(this);
  }

  /** A word for any frame but the finished reply. */
  get state() {
    if (this.transport.playing) return "Resolving";
    return this.recording.broken ? "Stopped" : "Paused";
  }

  clear() {
    this.recording = null;
    this.transport.reset();
    this.film.clear();
    this.caption.textContent = "";
    report(this.stage, [], []);
    this.draw(null, null);
  }

  async run(request, signal) {
    const recording = (this.recording = new Recording(request));
    const { transport } = this;
    this.#waited = 0;
    this.caption.textContent = WAITING;
    transport.play();
    try {
      for await (const event of events(request, signal)) {
        const known = recording.frames.length;
        recording.add(event);
        for (const frame of recording.frames.slice(known)) this.film.add(frame, this.pictured(recording, frame));
        transport.end = recording.frames.length - 1;
        if (!known || event.type === "done") this.show();
      }
      if (transport.playing && wantsStillness()) transport.seek(transport.end);
      report(this.stage, figuresOf(recording.reply), notesOf(recording.reply));
    } catch (error) {
      recording.over = true;
      if (this.recording === recording) {
        transport.pause();
        if (recording.frames.length) this.show();
        else this.clear();
      }
      throw error;
    } finally {
      recording.over = true;
    }
  }

  show() {
    const { recording, transport } = this;
    const frame = recording?.frames[transport.position];
    if (!frame) return;
    this.caption.textContent = transport.slider.ariaValueText = captionOf(recording, frame);
    this.film.mark(transport.position);
    this.draw(recording, frame);
  }

  advance(milliseconds) {
    const { recording, transport } = this;
    let index = !recording.over && wantsStillness() ? transport.end : transport.position;
    this.#waited += milliseconds;
    while (index < transport.end && this.#waited >= this.#dwell(index)) this.#waited -= this.#dwell(index++);
    if (index !== transport.position) transport.moveTo(index);
    if (index < transport.end) return true;
    this.#waited = recording.over ? 0 : Math.min(this.#waited, STEP.shortest); // waiting for the model earns no credit
    return !recording.over;
  }

  /** How long a frame stays, in milliseconds. The more frames, the shorter. */
  #dwell(index) {
    const { frames, commits } = this.recording;
    const slowness = Number(this.transport.speed.value);
    if (!slowness) return 1000 * (frames[index + 1].at - frames[index].at);
    const frame = frames[index];
    const causal = frame.kind === "commit" && !frame.drafted;
    if (causal) return slowness * Math.min(TOKEN.longest, TOKEN.all / commits.length);
    const step = Math.max(STEP.shortest, Math.min(STEP.longest, STEP.all / (frames.length - commits.length)));
    return slowness * step * (frame.repair ? 2 : 1);
  }
}

function captionOf(recording, frame) {
  const masked = frame.tokens.some((token) => token.kind === "mask");
  if (frame.kind === "noise") return `Canvas ${frame.canvas + 1} · ${masked ? "masks" : "noise"}`;
  if (frame.kind === "commit") {
    if (!frame.at) return recording.over ? "Before the first hole" : WAITING;
    const state = recording.endsWith(frame) ? "Finished" : "Committed";
    return `${state} · ${counted(frame.settled, "token")} · ${duration(frame.at)}`;
  }
  const count = (flag) => frame.tokens.filter((token) => token[flag]).length;
  const facts = [`Canvas ${frame.canvas + 1}`, `step ${frame.step + 1}`];
  facts.push(`${count("accepted")} of ${frame.tokens.length} accepted`);
  if (count("revised")) facts.push(`${count("revised")} revised`);
  return [...facts, duration(frame.at)].join(" · ");
}
