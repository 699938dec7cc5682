// An editable Sudoku board, over which the model's guesses are drawn.

import { describe } from "./canvas.js";
import { classes, element } from "./dom.js";
import { conflicts, isDigit, readPuzzle } from "./grid.js";
import { band } from "./recording.js";

const MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

export class Board {
  constructor(box, { inspector, onEdit, onError }) {
    Object.assign(this, { inspector, onEdit, onError });
    this.cells = Array.from({ length: 81 }, (_, index) => this.#newCell(box, index));
    box.addEventListener("pointerleave", () => (inspector.textContent = ""));
    box.addEventListener("paste", (event) => this.#paste(event));
  }

  /** 81 strings, empty for a blank. */
  get clues() {
    return this.cells.map((cell) => cell.input.value);
  }

  set clues(clues) {
    for (const [index, cell] of this.cells.entries()) cell.input.value = clues[index];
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
    const inspect = () => (this.inspector.textContent = cell.token ? `${place}: ${describe(cell.token)}` : "");
    input.addEventListener("pointerenter", inspect);
    input.addEventListener("focus", () => {
      for (const other of this.cells) other.input.tabIndex = other === cell ? 0 : -1; // the board is one stop for Tab
      inspect();
    });
    input.addEventListener("input", (event) => {
      const typed = event.data?.at(-1) ?? "";
      const kept = /^[0. ]?$/.test(typed) ? "" : input.value.replace(/[^1-9]/g, "").slice(0, 1);
      input.value = isDigit(typed) ? typed : kept;
      this.onEdit();
    });
    input.addEventListener("keydown", (event) => this.#press(event, index));
    return cell;
  }

  #press(event, index) {
    if (event.key in MOVES) {
      const [down, across] = MOVES[event.key];
      this.cells[9 * ((Math.floor(index / 9) + down + 9) % 9) + ((index + across + 9) % 9)].input.focus();
    } else if (event.key === "Backspace" || event.key === "Delete") {
      this.cells[index].input.value = "";
      this.onEdit();
    } else return;
    event.preventDefault();
  }

  #paste(event) {
    const cells = readPuzzle(event.clipboardData.getData("text"));
    event.preventDefault();
    if (cells.length === 1) event.target.value = cells[0];
    else if (cells.length === 81) this.clues = cells;
    else return this.onError(`A Sudoku has 81 cells, with 0 or . for a blank. The pasted text has ${cells.length}.`);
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
