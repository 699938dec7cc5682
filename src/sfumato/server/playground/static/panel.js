// What every tab has: a form with examples, Run and Stop, a line for errors, and a stage.

import { element, template, wantsStillness } from "./dom.js";
import { report } from "./report.js";

export class Panel {
  #running = null;
  #touched = false;

  constructor(id) {
    this.root = document.getElementById(id);
    this.form = this.find("form");
    this.stage = this.find(".stage");
    this.fields = this.form.elements;
    this.form.append(template("settings"));
    this.stage.prepend(template("heading"));
    this.stage.append(template("player"));
    this.inspector = this.find(".inspector");
    for (const type of ["input", "paste", "submit"]) this.root.addEventListener(type, () => (this.#touched = true));
    this.fields.stop.addEventListener("click", () => this.stop());
    document.addEventListener("keydown", (event) => {
      if (this.root.hidden || document.querySelector("dialog[open]")) return;
      if (event.key === "Escape") this.stop();
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
        event.preventDefault();
        this.form.requestSubmit();
      }
    });
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  /** A button for each example that the model can do. The first is loaded, unless the user has begun already. */
  offer(examples, load) {
    const list = (offered) => {
      const buttons = offered.map((example) => {
        const button = Object.assign(element("button", "", example.name), { type: "button" });
        button.addEventListener("click", () => {
          this.#touched = true;
          this.discard();
          load(example);
        });
        return button;
      });
      this.find(".examples").replaceChildren(...buttons);
      if (!this.#touched) load(offered[0]);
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

  stop() {
    this.#running?.abort();
  }

  /** Stops without a word, since the run is about to be replaced. */
  discard() {
    this.stop();
    this.#running = null;
    this.complain("");
  }

  complain(message) {
    Object.assign(this.find(".error"), { textContent: message, hidden: !message });
  }

  async #attempt(run, controller) {
    if (controller !== this.#running) return;
    this.#setBusy(true);
    if (this.stage.offsetTop > this.form.offsetTop) {
      this.stage.scrollIntoView({ behavior: wantsStillness() ? "auto" : "smooth", block: "nearest" });
    }
    try {
      await run(this.#settings(), controller.signal);
    } catch (error) {
      if (controller !== this.#running) return;
      if (controller.signal.aborted) report(this.stage, [], ["stopped before the reply ended"]);
      else {
        this.complain(error.message);
        this.find(".error").scrollIntoView({ block: "nearest" });
      }
    } finally {
      this.#setBusy(false);
    }
  }

  #settings() {
    const given = ["seed", "steps", "max_tokens"].filter((name) => this.fields[name].value);
    return Object.fromEntries(given.map((name) => [name, this.fields[name].valueAsNumber]));
  }

  #setBusy(busy) {
    if (!busy && document.activeElement === this.fields.stop) this.fields.run.focus();
    this.fields.stop.disabled = !busy;
    this.stage.classList.toggle("running", busy);
  }
}
