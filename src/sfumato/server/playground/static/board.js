// An editable Sudoku board, over which the model's guesses are drawn.

import { describe } from "./canvas.js";
import { classes, element } from "./dom.js";
import { conflicts, isDigit, readPuzzle } from "./grid.js";
import { band } from "./recording.js";

const MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

export class Board {
  #clues = Array(81).fill("");
  #chosen = -1;
  #movedOn = false; // typing, and not the user, brought the cursor to its cell

  constructor(box, { inspector, onEdit, onError }) {
    Object.assign(this, { inspector, onEdit, onError });
    this.cells = Array.from({ length: 81 }, (_, index) => this.#newCell(box, index));
    box.addEventListener("pointerleave", () => inspector.hover(null));
    box.addEventListener("paste", (event) => this.#paste(event));
  }

  /** 81 strings, empty for a blank. */
  get clues() {
    return this.#clues;
  }

  set clues(clues) {
    this.#clues = clues;
    for (const [index, cell] of this.cells.entries()) cell.input.value = clues[index];
  }

  /** Leaves the cursor in the first cell. */
  empty() {
    this.#write(0, Array(81).fill(""), 0);
  }

  /** Draws a token, or none, in each cell, and counts what is wrong with the grid that they make. */
  show(tokens) {
    const { clues } = this;
    const guesses = clues.map((_, index) => (tokens[index]?.noise ? undefined : tokens[index]?.text));
    const clashing = conflicts(clues.map((clue, index) => guesses[index] ?? clue));
    const overwritten = clues.map((clue, index) => Boolean(clue && guesses[index]) && guesses[index] !== clue);
    for (const [index, cell] of this.cells.entries()) {
      paint(cell, clues[index], tokens[index], clashing[index], overwritten[index]);
    }
    if (!tokens.length) this.#chosen = -1;
    this.inspector.refresh();
    return {
      conflicts: clashing.filter(Boolean).length,
      overwritten: overwritten.filter(Boolean).length,
      missing: guesses.filter((guess) => !isDigit(guess)).length,
    };
  }

  #newCell(box, index) {
    const place = `Row ${Math.floor(index / 9) + 1}, column ${(index % 9) + 1}`;
    const cell = { guess: element("span", "guess"), was: element("del"), input: element("input") };
    const { input } = cell;
    cell.holder = box.appendChild(element("div", "cell", cell.guess, cell.was, input));
    Object.assign(input, { ariaLabel: place, inputMode: "numeric", autocomplete: "off", tabIndex: index ? -1 : 0 });
    const subject = () => cell.token && [cell.holder, `${place}: ${describe(cell.token)}`];
    const choose = () => {
      for (const other of this.cells) other.input.tabIndex = other === cell ? 0 : -1; // the board is one stop for Tab
      this.#chosen = index;
      this.#movedOn = false;
      this.inspector.hold(subject);
    };
    input.addEventListener("pointerenter", (event) => event.pointerType !== "touch" && this.inspector.hover(subject));
    input.addEventListener("pointerdown", () => {
      // A phone's keyboard would cover the details and the slider, so over an answer it waits for a second tap.
      input.inputMode = cell.token && index !== this.#chosen ? "none" : "numeric";
    });
    input.addEventListener("blur", () => (input.inputMode = "numeric"));
    for (const type of ["focus", "click"]) input.addEventListener(type, choose);
    input.addEventListener("input", ({ data, inputType }) => {
      const typed = readPuzzle((data ?? "").replace(/^ $/, "."));
      input.value = this.#clues[index];
      if (inputType?.startsWith("delete")) this.#write(index, [""], index);
      else if (typed.length) this.#enter(index, typed);
    });
    input.addEventListener("keydown", (event) => this.#press(event, index));
    return cell;
  }

  #press(event, index) {
    if (event.key in MOVES) {
      const [down, across] = MOVES[event.key];
      this.cells[9 * ((Math.floor(index / 9) + down + 9) % 9) + ((index + across + 9) % 9)].input.focus();
    } else if (event.key === "Backspace" || event.key === "Delete") {
      // Backspace takes back what was just typed, even if the cursor has moved on to an example's clue.
      const back = event.key === "Backspace" && index > 0 && (this.#movedOn || !this.#clues[index]);
      this.#write(index - back, [""], index - back);
    } else return;
    event.preventDefault();
  }

  #paste(event) {
    const index = this.cells.findIndex((cell) => cell.input === event.target);
    event.preventDefault();
    this.#enter(Math.max(0, index), readPuzzle(event.clipboardData.getData("text")));
  }

  /** A whole puzzle, or up to a row's worth of cells from the cursor on. */
  #enter(index, cells) {
    const next = index + cells.length;
    if (cells.length === 81) this.#write(0, cells, index);
    else if (cells.length && cells.length <= 9 && next <= 81) this.#write(index, cells, Math.min(next, 80));
    else this.onError(`A Sudoku has 81 cells, with 0 or . for a blank. The pasted text has ${cells.length}.`);
  }

  #write(first, cells, cursor) {
    this.clues = this.#clues.map((clue, index) => cells[index - first] ?? clue);
    this.cells[cursor].input.focus();
    this.#movedOn = cursor === first + cells.length;
    this.onEdit();
  }
}

function paint(cell, clue, token, conflict, overwritten) {
  const { noise, revised, pinned } = token ?? {};
  const own = token && (!clue || overwritten); // the model's, as opposed to a clue that it repeats
  const hazy = own && token.accepted === false;
  const flags = { clue: clue && !own, noise, revised: own && revised, conflict: conflict || overwritten, overwritten };
  cell.token = token;
  cell.holder.className = classes({ cell: true, pinned, hazy, ...flags });
  cell.holder.dataset.band = own ? band(token.confidence) : "";
  cell.input.ariaInvalid = conflict || overwritten;
  cell.guess.textContent = !own ? "" : noise ? [...token.text.trim()].slice(0, 2).join("") : digitOr(token.text);
  cell.was.textContent = overwritten ? clue : own && revised ? digitOr(token.history.at(-1)) : "";
}

const digitOr = (text) => (/^[0-9]$/.test(text) ? text : "?");
