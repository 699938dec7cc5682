// The Sudoku tab: the canvas laid out as a grid, and an honest verdict on it.

import { Board } from "./board.js";
import { CanvasView } from "./canvas.js";
import { counted } from "./dom.js";
import { SUDOKUS } from "./examples.js";
import { cellsOf, readPuzzle } from "./grid.js";
import { Panel } from "./panel.js";
import { Player } from "./player.js";
import { solvable } from "./solvable.js";

const IMPOSSIBLE = "No grid can keep all of these clues.";

const panel = new Panel("sudoku");
const canvas = new CanvasView(panel.find(".canvas"), panel.inspector);
const player = new Player(panel, draw, pictured);
const board = new Board(panel.find(".board"), {
  inspector: panel.inspector,
  onError: (message) => panel.complain(message),
  onEdit: () => panel.discard(),
});
const searched = { clues: null, solvable: null };

function cellsAt(recording, frame) {
  return cellsOf(recording.tokensAt(frame), recording.request.pin || frame.kind === "noise");
}

function pictured(recording, frame) {
  const { clues } = board;
  return cellsAt(recording, frame).map((token, cell) => (clues[cell] ? null : token));
}

function draw(recording, frame) {
  const faults = board.show(recording ? cellsAt(recording, frame) : []);
  const [verdict, reasons, bad] = judge(recording, frame, faults);
  panel.find(".verdict").textContent = verdict;
  panel.find(".verdict").classList.toggle("bad", Boolean(bad));
  panel.find(".reasons").textContent = reasons;
  canvas.show(recording?.tokensAt(frame) ?? []);
}

/** True or false, or null if that is not known. */
function hasSolution() {
  const { clues } = board;
  if (searched.clues !== clues) Object.assign(searched, { clues, solvable: solvable(clues) });
  return searched.solvable;
}

function judge(recording, frame, { conflicts, overwritten, missing }) {
  const faults = [
    conflicts && `${counted(conflicts, "cell")} in conflict, flagged at the corner.`,
    overwritten && `${counted(overwritten, "clue")} changed.`,
    recording && missing && `${counted(missing, "cell")} without a digit from 1 to 9.`,
  ].filter(Boolean).join(" ");
  if (!recording) {
    if (conflicts) return ["No solution", `The clues break the rules: ${faults}`, true];
    if (hasSolution() === false) return ["No solution", IMPOSSIBLE, true];
    return [counted(board.clues.filter(Boolean).length, "clue"), "Press Run, and watch the grid resolve."];
  }
  if (!recording.endsWith(frame)) {
    if (hasSolution() === false) return [player.state, IMPOSSIBLE];
    return [player.state, frame.kind === "noise" ? "Every free position starts as noise." : faults || "No conflicts."];
  }
  if (!faults) return ["Solved", "Every row, column and box holds 1 to 9, and every clue is kept."];
  if (hasSolution() === false) return ["No solution", `${IMPOSSIBLE} ${faults}`, true];
  return ["Not solved", `${faults} ${adviceOn(recording)}`, true];
}

function adviceOn({ request, reply }) {
  if (reply.cut) return "Allow more tokens.";
  if (reply.steps >= request.steps) return "Allow more steps.";
  return hasSolution() ? "A solution exists, so another seed may do better." : "There may be no solution.";
}

panel.fields.empty.addEventListener("click", () => board.empty());
panel.offer(SUDOKUS, (example) => (board.clues = readPuzzle(example.clues)));
panel.onRun((settings, signal) => {
  const text = board.clues.map((clue) => clue || "0").join("");
  return player.run({ task: "sudoku", text, pin: panel.fields.pin.checked, ...settings }, signal);
});
