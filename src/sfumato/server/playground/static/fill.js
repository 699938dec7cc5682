// The Fill tab: a text whose holes fill from left to right, above the canvas that is working on one.

import { CanvasView } from "./canvas.js";
import { element } from "./dom.js";
import { HOLE, TEXTS } from "./examples.js";
import { Panel } from "./panel.js";
import { Player } from "./player.js";
import { band } from "./recording.js";

const panel = new Panel("fill");
const { text, hole } = panel.fields;
const canvas = new CanvasView(panel.find(".canvas"), panel.inspector);
const player = new Player(panel, draw);

function draw(recording, frame) {
  const [first, ...parts] = (recording?.request.text ?? text.value).split(/(?:<\|hole\|>)+/);
  const holes = parts.flatMap((part, index) => [holeAt(recording, frame, index + 1, part), part]);
  panel.find(".document").replaceChildren(first, ...holes);
  const shown = recording?.frames.slice(0, recording.frames.indexOf(frame) + 1);
  canvas.show(shown?.findLast((one) => one.kind !== "commit")?.tokens ?? []);
}

/** The first commit is the text before any hole. Each later one is a hole's text and the part after it. */
function holeAt(recording, frame, number, part) {
  if (!frame || number > frame.commits) return element("mark", "hole open");
  const { commits } = recording;
  const filled = number < frame.commits;
  const written = filled ? commits[number].text : (frame.text ?? "");
  if (filled && written.startsWith(HOLE)) return element("mark", "hole open"); // no text was likely
  const mark = element("mark", filled ? "hole filled" : "hole open");
  mark.textContent = filled ? written.slice(0, written.length - part.length) : written;
  const start = commits.slice(0, number).reduce((sum, commit) => sum + commit.tokens.length, 0);
  const tokens = filled ? recording.committed.slice(start).slice(0, commits[number].tokens.length) : frame.tokens;
  const known = tokens.filter((token) => token.kind === "text" && token.confidence != null);
  if (known.length) mark.dataset.band = band(Math.min(...known.map((token) => token.confidence)));
  return mark;
}

text.addEventListener("input", () => panel.discard());
hole.addEventListener("click", () => {
  text.setRangeText(HOLE, text.selectionStart, text.selectionEnd, "end");
  text.focus();
  panel.discard();
});
panel.offer(TEXTS, (example) => (text.value = example.text));
panel.onRun((settings, signal) => player.run({ task: "fill", text: text.value, ...settings }, signal));
