// Draws tokens as tinted text, and tells the story of the one that is pointed at.

import { classes, element } from "./dom.js";
import { band, closesThought, opensThought } from "./recording.js";

const LONGEST_NOISE = 4; // characters; random tokens are longer than those of a text
const ROOMY = 128; // a canvas of more tokens gets smaller type

export function describe(token) {
  if (token.noise) return "random noise";
  if (token.kind === "mask") return "a mask, not yet revealed";
  const facts = [JSON.stringify(token.text)];
  if (token.pinned) facts.push(token.repaired ? "repaired and pinned" : "pinned");
  else if (token.repaired) facts.push("repaired");
  else if (token.confidence != null) facts.push(`${(100 * token.confidence).toFixed(1)}% confidence`);
  if (!token.pinned) facts.push(token.final ? "final" : token.accepted ? "accepted" : "renoised for the next step");
  if (token.refused) facts.push("breaks a rule");
  const earlier = (token.history ?? []).slice(-4).map((text) => JSON.stringify(text));
  if (earlier.length) facts.push(`was ${earlier.join(" → ")}`);
  return facts.join(" · ");
}

export class CanvasView {
  #slots = []; // kept from frame to frame, so that colours fade instead of jumping
  #chosen = -1;
  #followed = null;

  constructor(box, inspector) {
    Object.assign(this, { box, inspector });
    Object.assign(box, { tabIndex: 0, role: "group", ariaLabel: "Canvas. Left and right arrows inspect its tokens." });
    const positionOf = ({ target }) => this.#slots.findIndex((slot) => slot.chip.contains(target));
    box.addEventListener("pointerover", (event) => {
      const position = positionOf(event);
      if (position >= 0 && event.pointerType !== "touch") inspector.hover(this.#subject(position));
    });
    box.addEventListener("pointerleave", () => inspector.hover(null));
    box.addEventListener("click", (event) => this.#choose(positionOf(event)));
    box.addEventListener("keydown", (event) => {
      const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!move) return;
      event.preventDefault();
      this.#choose(Math.max(0, Math.min(this.#slots.length - 1, this.#chosen + move)));
      this.#slots[this.#chosen]?.chip.scrollIntoView({ block: "nearest" });
    });
  }

  show(tokens) {
    for (const slot of this.#slots.splice(tokens.length)) slot.holder.remove();
    const end = tokens.findIndex((token) => token.kind === "end" && token.accepted);
    let thought = false;
    for (const [position, token] of tokens.entries()) {
      const slot = (this.#slots[position] ??= this.#newSlot());
      thought ||= opensThought(token);
      if (slot.token !== token) paint(slot, token, { thought, beyond: end >= 0 && position > end });
      thought &&= !closesThought(token);
    }
    if (!tokens.length) this.#chosen = -1;
    if (tokens.filter((token) => !token.final).length > ROOMY) this.box.classList.add("dense");
    this.inspector.refresh();
    this.#follow(tokens);
  }

  #newSlot() {
    const face = element("span");
    const was = element("del");
    const chip = element("span", "", face, was);
    return { face, was, chip, holder: this.box.appendChild(element("span", "", chip)) };
  }

  #choose(position) {
    this.#chosen = position;
    this.inspector.hold(this.#subject(position));
  }

  #subject(position) {
    return () => {
      const slot = this.#slots[position];
      return slot && [slot.chip, `Token ${position + 1}: ${describe(slot.token)}`];
    };
  }

  /** Scrolls to the canvas's start, or without a canvas to the last token. Within a canvas, the user may scroll. */
  #follow(tokens) {
    const first = tokens.findIndex((token) => !token.final);
    const place = `${first} of ${tokens.length}`;
    if (place === this.#followed || !this.box.clientHeight) return;
    this.#followed = place;
    const top = first < 0 ? this.box.scrollHeight : this.#slots[first].chip.offsetTop - this.box.clientHeight / 8;
    this.box.scrollTop = top;
  }
}

function paint(slot, token, { thought, beyond }) {
  const { noise, final, pinned, revised, refused, repaired, kind } = token;
  const hazy = !noise && !final && token.accepted === false;
  const flags = { noise, final, pinned: pinned && !final, revised, refused, repaired, hazy, thought, beyond };
  const text = noise ? [...token.text].slice(0, LONGEST_NOISE).join("") : token.text;
  const doubtful = noise || beyond || (hazy && token.confidence < 0.6); // its line ends would make the text jump
  const breaks = final || doubtful ? 0 : text.split("\n").length - 1;
  slot.token = token;
  slot.chip.className = classes({ token: true, [kind]: true, ...flags });
  slot.chip.dataset.band = band(token.confidence);
  slot.face.textContent = kind === "end" ? "" : final ? text : text.replaceAll("\n", "↵");
  slot.was.textContent = revised && kind !== "end" ? token.history.at(-1).replaceAll("\n", "↵") : "";
  while (slot.chip.nextSibling) slot.chip.nextSibling.remove();
  slot.holder.append(...Array.from({ length: breaks }, () => element("br")));
}
