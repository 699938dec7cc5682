// The rules of Sudoku, and how a grid is read from tokens. Nothing here solves one.

import { closesThought } from "./recording.js";

const CELLS = [...Array(81).keys()];
const boxOf = (cell) => 3 * Math.floor(cell / 27) + Math.floor((cell % 9) / 3);
export const unitsOf = (cell) => [Math.floor(cell / 9), cell % 9, boxOf(cell)];
const PEERS = CELLS.map((cell) => {
  const own = unitsOf(cell);
  return CELLS.filter((other) => other !== cell && unitsOf(other).some((unit, kind) => unit === own[kind]));
});

export const isDigit = (text) => /^[1-9]$/.test(text);

/** For each cell, whether its digit is also elsewhere in its row, column or box. */
export function conflicts(digits) {
  return CELLS.map((cell) => isDigit(digits[cell]) && PEERS[cell].some((other) => digits[other] === digits[cell]));
}

/** A token for each cell that the reply has reached. `byPosition` is for nine lines of nine one-digit tokens. */
export function cellsOf(tokens, byPosition) {
  const answer = tokens.slice(tokens.findLastIndex(closesThought) + 1);
  if (byPosition) return CELLS.map((cell) => answer[cell + Math.floor(cell / 9)]);
  const end = answer.findIndex((token) => token.kind === "end" && token.accepted);
  const digits = answer
    .slice(0, end < 0 ? undefined : end)
    .filter((token) => token.kind === "text")
    .flatMap((token) => (token.text.match(/[0-9]/g) ?? []).map((text) => ({ ...token, text })));
  const last = digits.slice(-81); // words before the grid may hold numbers too
  return CELLS.map((cell) => last[cell]);
}

/** The cells of a pasted puzzle, with "" for a blank. */
export function readPuzzle(text) {
  return (text.match(/[0-9.]/g) ?? []).map((cell) => (isDigit(cell) ? cell : ""));
}
