// Starts the tabs, and asks the server what it serves.

import { modelInfo } from "./api.js";
import { number } from "./dom.js";
import "./fill.js";
import "./race.js";
import "./schema.js";
import "./sudoku.js";
import "./write.js";

const tabs = [...document.querySelectorAll("[role=tab]")];
const nameOf = (tab) => tab.getAttribute("aria-controls");

function showTab() {
  const chosen = tabs.find((tab) => `#${nameOf(tab)}` === location.hash) ?? tabs[0];
  for (const tab of tabs) {
    tab.ariaSelected = tab === chosen;
    tab.tabIndex = tab === chosen ? 0 : -1;
    document.getElementById(nameOf(tab)).hidden = tab !== chosen;
  }
}

function choose(tab) {
  history.replaceState(null, "", `#${nameOf(tab)}`);
  showTab();
  tab.focus();
}

for (const tab of tabs) {
  tab.addEventListener("click", () => choose(tab));
  tab.addEventListener("keydown", (event) => {
    const index = tabs.indexOf(tab);
    const next = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: -1 }[event.key];
    if (next === undefined || event.altKey) return;
    event.preventDefault();
    choose(tabs.at(next % tabs.length));
  });
}

/** A model without a canvas writes token by token, and has nothing to show in the tabs that are about one. */
function offerOnly(modes) {
  for (const option of document.querySelectorAll("select[name=mode] option")) {
    if (!modes.includes(option.value)) option.remove();
  }
  if (modes.includes("diffusion")) return;
  for (const tab of tabs.filter((tab) => ["sudoku", "fill", "race"].includes(nameOf(tab)))) {
    tabs.splice(tabs.indexOf(tab), 1);
    tab.remove();
  }
  document.querySelector("#write h2").textContent = "A token at a time";
  document.querySelector("#write .lede").textContent = "This model has no canvas. Each token follows from those before it.";
}

async function introduce() {
  const label = document.getElementById("model");
  try {
    const model = await modelInfo();
    const mini = model.id === "mini";
    label.textContent = `${model.id} · context ${number(model.context_length)}`;
    offerOnly(model.modes);
    document.dispatchEvent(new CustomEvent("model", { detail: { mini, sees: model.input_modalities.includes("image") } }));
    return mini;
  } catch (error) {
    label.textContent = error.message;
    document.addEventListener("answered", introduce, { once: true });
    return false;
  }
}

// mini is sure of its other tasks after one step, so only a Sudoku shows it at work.
const first = (await introduce()) ? "#sudoku" : "#write";
if (!location.hash) history.replaceState(null, "", first);
addEventListener("hashchange", showTab);
showTab();
