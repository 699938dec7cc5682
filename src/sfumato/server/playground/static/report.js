// A finished run's true figures, and whatever the user should know about it.

import { duration, element, number } from "./dom.js";

export function figuresOf(reply) {
  return [
    ["tokens a second", number(reply.tokens_per_second)],
    ["tokens", number(reply.tokens)],
    ["steps", number(reply.steps)],
    ["forward passes", number(reply.forward_passes)],
    ...(reply.repairs ? [["repairs", number(reply.repairs)]] : []),
    ["true time", duration(reply.seconds)],
    ["seed", `${reply.seed}`],
  ];
}

export function notesOf(reply) {
  const notes = [...reply.notes];
  if (reply.cut) notes.push("the reply was cut off by the limit on tokens or by the context");
  if (reply.crowded) notes.push("other requests ran at the same time, so this speed is too low");
  return notes;
}

export function report(stage, figures, notes) {
  const figure = ([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value));
  stage.querySelector(".figures").replaceChildren(...figures.map(figure));
  stage.querySelector(".notes").replaceChildren(...notes.map((note) => element("li", "", note)));
}
