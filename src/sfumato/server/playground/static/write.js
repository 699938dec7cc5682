// The Write tab: any prompt, in any mode.

import { CanvasView } from "./canvas.js";
import { PROMPTS } from "./examples.js";
import { Images } from "./images.js";
import { Panel } from "./panel.js";
import { Player } from "./player.js";

const panel = new Panel("write");
const { prompt, mode, think } = panel.fields;
const images = new Images(panel);
const canvas = new CanvasView(panel.find(".canvas"), panel.inspector);
const player = new Player(panel, (recording, frame) => canvas.show(recording?.tokensAt(frame) ?? []));

panel.offer(PROMPTS, (example) => (prompt.value = example.prompt));
panel.onRun(async (settings, signal) => {
  const own = { text: prompt.value, images: await images.urls(), mode: mode.value, think: think.checked };
  return player.run({ task: "write", ...own, ...settings }, signal);
});
