// The events of one run, as frames that can be shown in any order.

const BANDS = [0.3, 0.6, 0.9, 0.99];

/** From 0, unsure, to 4. A token that was written causally has no confidence until the reply ends. */
export const band = (confidence) => (confidence == null ? "" : BANDS.filter((edge) => confidence >= edge).length);

const isMarker = (token, text) => token.kind === "marker" && token.text === text && !token.noise;
export const opensThought = (token) => isMarker(token, "<|channel>");
export const closesThought = (token) => isMarker(token, "<channel|>");

export class Recording {
  /** Each has a `kind` (noise, draft or commit), its time `at`, the canvas's `tokens`, and what was final by then. */
  frames = [];
  committed = []; // tokens
  commits = []; // events
  reply = null;
  over = false; // finished, stopped or failed

  constructor(request) {
    this.request = request;
  }

  /** Whether it was stopped, or failed, before the reply ended. */
  get broken() {
    return this.over && this.reply === null;
  }

  add(event) {
    const last = this.frames.at(-1);
    if (event.repair) this.#noteRepair(event.repair);
    if (event.type === "draft") this.#addDraft(event, last);
    if (event.type === "commit") this.#addCommit(event, last);
    if (event.type === "done") {
      this.reply = event;
      this.committed = this.committed.map((token, at) => ({ ...token, confidence: event.confidence[at] }));
    }
  }

  /** All that there is to see in a frame: the final tokens, then the canvas. */
  tokensAt(frame) {
    return [...this.committed.slice(0, frame.settled), ...frame.tokens];
  }

  /** Whether this frame shows the finished reply. */
  endsWith(frame) {
    return this.reply !== null && frame === this.frames.at(-1);
  }

  #addDraft({ at, canvas, step, text, tokens, noise, repair }, last) {
    const start = noise?.map((token) => ({ ...token, noise: !token.pinned && token.kind !== "mask" }));
    if (start) this.#push({ kind: "noise", at, canvas, tokens: start });
    const traced = tokens.map((token, position) => {
      const before = noise ? null : last.tokens[position];
      return trace(token, before, position === repair?.position);
    });
    this.#push({ kind: "draft", at, canvas, step, text, tokens: traced });
  }

  #addCommit(event, last) {
    for (const [position, token] of event.tokens.entries()) {
      const drafted = last?.tokens[position];
      const repaired = position === event.repair?.position;
      const known = drafted?.id === token.id ? drafted : { repaired };
      this.committed.push({ ...known, ...token, final: true, revised: false });
    }
    this.commits.push(event);
    this.#push({ kind: "commit", at: event.at, tokens: [], drafted: last?.kind === "draft" });
  }

  /** A repair is known one event after the draft that needed it. */
  #noteRepair(repair) {
    const draft = this.frames.findLast((frame) => frame.kind === "draft");
    draft.repair = repair;
    draft.tokens[repair.position] = { ...draft.tokens[repair.position], refused: true };
  }

  #push(frame) {
    this.frames.push({ ...frame, settled: this.committed.length, commits: this.commits.length });
  }
}

/** `history` is the texts that the position held before this one. */
function trace(token, before, repaired) {
  if (!before || before.kind === "mask" || token.kind === "mask") return { ...token, history: [] };
  const revised = before.id !== token.id && !(before.kind === "end" && token.kind === "end");
  const history = revised ? [...before.history, before.text] : before.history;
  return { ...token, revised, history, repaired: repaired || before.repaired };
}
