// What every tab has: a form with examples, Run and Stop, a line for errors, and a stage.

import { element, template, wantsStillness } from "./dom.js";
import { Inspector } from "./inspector.js";
import { report } from "./report.js";

export class Panel {
  #running = null;
  #busy = false;
  #replay = null;
  #touched = false;

  constructor(id) {
    this.root = document.getElementById(id);
    this.form = this.find("form");
    this.stage = this.find(".stage");
    this.fields = this.form.elements;
    this.form.append(template("settings"));
    this.stage.prepend(template("heading"));
    this.stage.append(template("player"));
    this.inspector = new Inspector(this.find(".inspector"));
    this.form.noValidate = true; // the browser's own refusal would leave the last result standing
    for (const type of ["input", "paste", "submit"]) this.root.addEventListener(type, () => (this.#touched = true));
    this.fields.stop.addEventListener("click", () => this.stop());
    this.stage.addEventListener("playback", () => this.#offerStop());
    document.addEventListener("keydown", (event) => {
      if (document.querySelector("dialog[open]")) return;
      if (event.key === "Escape") this.stop(); // also in a tab that was left while it ran
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !this.root.hidden) {
        event.preventDefault();
        this.form.requestSubmit();
      }
    });
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  /** What shows this tab's runs. It has a `transport`, and `clear()` takes a run off the stage. */
  attach(replay) {
    this.#replay = replay;
  }

  /** A button for each example that the model can do. The first is loaded, unless the user has begun already. */
  offer(examples, load) {
    const pick = (example) => {
      load(example);
      this.discard();
    };
    const list = (offered) => {
      const buttons = offered.map((example) => {
        const button = Object.assign(element("button", "", example.name), { type: "button" });
        button.addEventListener("click", () => {
          this.#touched = true;
          pick(example);
        });
        return button;
      });
      this.find(".examples").replaceChildren(...buttons);
      if (!this.#touched) pick(offered[0]);
    };
    list(examples.filter((example) => !example.real));
    document.addEventListener("model", ({ detail: { mini } }) => {
      this.find(".about-mini").hidden = !mini;
      if (!mini) list(examples);
    });
  }

  /** `run(settings, signal)` is called for each press of Run, after any earlier run has ended. */
  onRun(run) {
    let earlier = null;
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.discard();
      const controller = (this.#running = new AbortController());
      earlier = Promise.resolve(earlier).then(() => this.#attempt(run, controller));
    });
  }

  /** Halts the model and the replay. */
  stop() {
    this.#running?.abort();
    this.#replay.transport.pause();
  }

  /** Stops without a word, and leaves nothing of the last run, since what it answered has changed. */
  discard() {
    this.stop();
    this.#running = null;
    this.#replay.clear();
    this.inspector.hold(null);
    this.find(".error").hidden = true;
  }

  complain(message) {
    Object.assign(this.find(".error"), { textContent: message, hidden: false }).scrollIntoView({ block: "nearest" });
  }

  async #attempt(run, controller) {
    if (controller !== this.#running) return;
    this.#setBusy(true);
    try {
      const settings = this.#settings();
      if (this.stage.offsetTop > this.form.offsetTop) {
        this.stage.scrollIntoView({ behavior: wantsStillness() ? "auto" : "smooth", block: "nearest" });
      }
      await run(settings, controller.signal);
    } catch (error) {
      if (controller !== this.#running) return;
      if (controller.signal.aborted) report(this.stage, [], ["stopped before the reply ended"]);
      else this.complain(error.message);
    } finally {
      this.#setBusy(false);
    }
  }

  #settings() {
    const invalid = this.form.querySelector(":invalid");
    if (invalid) {
      invalid.focus();
      throw new Error(`${invalid.labels[0].firstChild.data.trim()}: ${invalid.validationMessage}`);
    }
    const given = ["seed", "steps", "max_tokens"].filter((name) => this.fields[name].value);
    return Object.fromEntries(given.map((name) => [name, this.fields[name].valueAsNumber]));
  }

  #setBusy(busy) {
    this.#busy = busy;
    this.stage.classList.toggle("running", busy);
    this.#offerStop();
  }

  #offerStop() {
    const { run, stop } = this.fields;
    const idle = !this.#busy && !this.#replay.transport.playing;
    if (idle && document.activeElement === stop) run.focus({ preventScroll: true });
    stop.disabled = idle;
  }
}
