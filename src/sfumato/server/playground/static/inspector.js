// The line of details on one token or cell. A mouse borrows it; a tap, a click or the keyboard keeps it, through every
// frame. A subject is a function that gives the element to outline and its details, or nothing if a frame lacks it.

export class Inspector {
  #held = null;
  #hovered = null;
  #outlined = null;

  constructor(line) {
    this.line = line;
  }

  hold(subject) {
    this.#held = subject;
    this.hover(null);
  }

  hover(subject) {
    this.#hovered = subject;
    this.refresh();
  }

  refresh() {
    const [element, details = ""] = this.#hovered?.() ?? this.#held?.() ?? [];
    this.#outlined?.classList.remove("chosen");
    (this.#outlined = element)?.classList.add("chosen");
    if (this.line.textContent !== details) this.line.textContent = details; // or a screen reader would repeat it
  }
}
