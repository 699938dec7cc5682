// The Schema tab: a reply held to a JSON Schema, with each repair that it took.

import { CanvasView } from "./canvas.js";
import { counted, element } from "./dom.js";
import { SCHEMAS } from "./examples.js";
import { Images } from "./images.js";
import { Panel } from "./panel.js";
import { Player } from "./player.js";

const panel = new Panel("schema");
const { prompt, schema } = panel.fields;
const images = new Images(panel);
const canvas = new CanvasView(panel.find(".canvas"), panel.inspector);
const player = new Player(panel, draw);

function draw(recording, frame) {
  const shown = recording?.frames.slice(0, recording.frames.indexOf(frame) + 1) ?? [];
  const reply = recording?.endsWith(frame) ? recording.reply : null;
  const verdict = panel.find(".verdict");
  canvas.show(recording?.tokensAt(frame) ?? []);
  panel.find(".repairs").replaceChildren(...shown.filter((one) => one.repair).map(repairLine));
  panel.find(".document").textContent = reply?.text ?? "";
  verdict.textContent = reply ? verdictOn(reply) : recording ? player.state : "";
  verdict.classList.toggle("bad", reply !== null && reply.finish_reason !== "stop");
}

function repairLine({ canvas, step, repair }) {
  const spelled = (text) => text.replaceAll("\n", "↵");
  const chosen = repair.chosen === null ? "the end" : element("ins", "", spelled(repair.chosen));
  const place = `Canvas ${canvas + 1}, step ${step + 1}, token ${repair.position + 1}: `;
  return element("li", "", place, element("del", "", spelled(repair.refused)), " became ", chosen);
}

function verdictOn({ cut, finish_reason, repairs }) {
  if (finish_reason !== "stop") return cut ? "Cut off, so it may not be valid" : "Not valid";
  return repairs ? `Valid after ${counted(repairs, "repair")}` : "Valid, with no repair";
}

/** The text itself is sent: JavaScript's numbers would round it, and its objects would put numeric keys first. */
function checked(text) {
  try {
    JSON.parse(text);
    return text;
  } catch (error) {
    throw new Error(`The schema is not JSON: ${error.message}`);
  }
}

for (const field of [prompt, schema]) field.addEventListener("input", () => panel.discard());
panel.offer(SCHEMAS, (example) => {
  prompt.value = example.prompt;
  schema.value = example.schema;
});
panel.onRun(async (settings, signal) => {
  const own = { text: prompt.value, schema: checked(schema.value.trim()), images: await images.urls() };
  return player.run({ task: "schema", ...own, ...settings }, signal);
});
