// Final tokens against time, with a line for each lane of the race.

import { counted, duration, shape } from "./dom.js";

const [WIDTH, HEIGHT] = [1000, 100]; // as in the page's viewBox

/** All lanes share both axes, and are drawn up to `seconds`. */
export function drawChart(figure, lanes, seconds) {
  const longest = Math.max(...lanes.map((lane) => lane.length));
  const most = Math.max(1, ...lanes.map((lane) => lane.recording?.committed.length ?? 0));
  const x = (at) => ((WIDTH * at) / longest).toFixed(1);
  const y = (tokens) => (HEIGHT * (1 - tokens / most)).toFixed(1);
  const drawn = lanes.filter((lane) => lane.length).flatMap((lane) => {
    const commits = lane.recording.frames.filter((frame) => frame.kind === "commit" && frame.at <= seconds);
    const stairs = commits.map((frame) => `H${x(frame.at)}V${y(frame.settled)}`).join("");
    const line = `M0 ${HEIGHT}${stairs}H${x(Math.min(seconds, lane.length))}`;
    return [
      shape("path", { d: `${line}V${HEIGHT}z`, class: `area ${lane.mode}` }),
      shape("path", { d: line, class: `line ${lane.mode}` }),
    ];
  });
  const range = longest ? `: up to ${counted(most, "token")} and ${duration(longest)}` : "";
  figure.querySelector("svg").replaceChildren(...drawn);
  figure.querySelector("figcaption").textContent = `Final tokens against time${range}`;
}
