// The Race tab. The modes run one at a time, since together they would share the engine's passes and the slowest
// would set the pace. The replay puts their clocks side by side.

import { events } from "./api.js";
import { drawChart } from "./chart.js";
import { duration, wantsStillness } from "./dom.js";
import { PROMPTS } from "./examples.js";
import { Lane } from "./lane.js";
import { Panel } from "./panel.js";
import { Recording } from "./recording.js";
import { notesOf, report } from "./report.js";
import { Transport } from "./transport.js";

const SLOWNESS = [1, 4, 16, 64];
const LONGEST_REPLAY = 12; // seconds, unless the race itself took longer

const panel = new Panel("race");
const caption = panel.find(".caption");
const lanes = ["diffusion", "causal", "verified"].map((mode) => new Lane(panel.find(".lanes"), mode, panel.inspector));
const speeds = SLOWNESS.map((times) => [times === 1 ? "True speed" : `${times}× slower`, times]);

// A position is a millisecond of the race.
const transport = new Transport(panel.stage, speeds, {
  show() {
    const seconds = transport.position / 1000;
    show(seconds);
    caption.textContent = transport.slider.ariaValueText = `Replay · ${duration(seconds)}`;
  },
  advance(milliseconds) {
    transport.moveTo(transport.position + milliseconds / transport.speed.value);
    return transport.position < transport.end;
  },
});

let warm = false;

function show(seconds) {
  for (const lane of lanes) lane.show(seconds);
  drawChart(panel.find(".chart"), lanes, seconds);
}

function clear() {
  transport.reset();
  report(panel.stage, [], []);
  caption.textContent = "";
  for (const lane of lanes) lane.recording = null;
  show(0);
}

function queue(queued) {
  for (const lane of lanes) lane.queued = queued;
  show(Infinity);
}

async function race(settings, signal) {
  const request = { task: "write", text: panel.fields.prompt.value, ...settings };
  queue(true);
  try {
    if (!warm) await warmUp(request, signal);
    for (const lane of lanes) {
      caption.textContent = `Running ${lane.mode} mode alone`;
      request.seed = (await record(lane, { ...request, mode: lane.mode }, signal)).seed;
    }
  } finally {
    caption.textContent = "";
    queue(false);
  }
  const longest = Math.max(...lanes.map((lane) => lane.length));
  transport.speed.value = SLOWNESS.findLast((times) => times * longest <= LONGEST_REPLAY) ?? 1;
  transport.end = Math.floor(1000 * longest) + 1;
  transport.moveTo(transport.end);
  if (!wantsStillness()) transport.play();
  summarise(lanes.map((lane) => lane.recording.reply));
}

/** A mode's first pass may compile kernels or read weights from disk, which is no part of its speed. */
async function warmUp(request, signal) {
  caption.textContent = "Warming up each mode";
  for (const { mode } of lanes) {
    for await (const _ of events({ ...request, mode, steps: 2, max_tokens: 2 }, signal));
  }
  warm = true;
}

/** Draws ten times a second at most: on one machine, the browser takes time from the model. */
async function record(lane, request, signal) {
  const recording = (lane.recording = new Recording(request));
  const drawing = setInterval(() => show(Infinity), 100);
  try {
    for await (const event of events(request, signal)) recording.add(event);
    return recording.reply;
  } finally {
    recording.over = true;
    clearInterval(drawing);
    show(Infinity);
  }
}

function summarise(replies) {
  const [diffusion, causal, verified] = replies;
  const pace = causal.tokens_per_second;
  const ratio = (reply) => (pace ? `${(reply.tokens_per_second / pace).toFixed(1)}×` : "–");
  const text = (reply) => (reply.text === causal.text ? "same text" : "different text");
  const figures = [
    [`diffusion over causal, ${text(diffusion)}`, ratio(diffusion)],
    [`verified over causal, ${text(verified)}`, ratio(verified)],
    ["seed", `${causal.seed}`],
  ];
  const notes = replies.flatMap((reply, index) => notesOf(reply).map((note) => `${lanes[index].mode}: ${note}`));
  report(panel.stage, figures, notes);
}

panel.attach({ transport, clear });
panel.offer(PROMPTS, (example) => (panel.fields.prompt.value = example.prompt));
panel.onRun(race);
