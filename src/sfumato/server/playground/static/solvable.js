// Whether clues can be completed. It gives no grid back, so what the page shows is always the model's.
//
// This is a search for an exact cover: 324 needs (each cell, and each digit in each row, column and box), of which
// each of 729 placements meets four.

import { isDigit, unitsOf } from "./grid.js";

const MOST_NODES = 1 << 15; // in one search; it runs at every key

const NEEDS_OF = Array.from({ length: 729 }, (_, placement) => {
  const [cell, digit] = [Math.floor(placement / 9), placement % 9];
  return [cell, ...unitsOf(cell).map((unit, kind) => 81 * (kind + 1) + 9 * unit + digit)];
});
const WAYS = Array.from({ length: 324 }, () => []);
for (const [placement, needs] of NEEDS_OF.entries()) for (const need of needs) WAYS[need].push(placement);

/** True or false, or null if the search gave up. */
export function solvable(clues) {
  // Among few clues, a search can wander for minutes far from the contradiction. So it starts again and again, and
  // begins with the needs that have failed most.
  const failures = new Float64Array(324).fill(1);
  for (let nodes = 128; nodes <= MOST_NODES; nodes *= 2) {
    const cover = new Cover(failures, nodes);
    const kept = clues.every((clue, cell) => !isDigit(clue) || cover.place(9 * cell + Number(clue) - 1));
    const found = kept && cover.search();
    if (found !== null) return found;
  }
  return null;
}

class Cover {
  #met = new Uint8Array(324);
  #open = new Uint8Array(324).fill(9); // for each need, the placements that can still meet it
  #barred = new Uint8Array(729); // for each placement, how many of its needs are met

  constructor(failures, nodes) {
    Object.assign(this, { failures, nodes });
  }

  place(placement) {
    if (this.#barred[placement]) return false;
    this.#count(placement, 1);
    return true;
  }

  search() {
    const need = this.#tightest();
    if (need < 0) return true;
    if (this.nodes-- === 0) return null;
    for (const placement of WAYS[need]) {
      if (!this.place(placement)) continue;
      const found = this.search();
      if (found !== false) return found;
      this.#count(placement, -1);
    }
    this.failures[need]++;
    return false;
  }

  #tightest() {
    let [best, least] = [-1, Infinity];
    for (let need = 0; need < 324; need++) {
      const open = this.#open[need];
      const slack = open < 2 ? open - 2 : open / this.failures[need];
      if (!this.#met[need] && slack < least) [best, least] = [need, slack];
    }
    return best;
  }

  /** Makes a placement with 1, and takes it back with -1. */
  #count(placement, change) {
    for (const need of NEEDS_OF[placement]) {
      this.#met[need] += change;
      for (const rival of WAYS[need]) {
        const wasFree = !this.#barred[rival];
        this.#barred[rival] += change;
        if (wasFree || !this.#barred[rival]) for (const other of NEEDS_OF[rival]) this.#open[other] -= change;
      }
    }
  }
}
