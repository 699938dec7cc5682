// Images for a prompt: chosen, dropped or pasted. The page's policy loads no data URL, so each is drawn on a canvas.

import { element, template } from "./dom.js";

const THUMBNAIL = 96; // pixels

export class Images {
  #held = []; // promises of data URLs
  #sees = true;

  constructor(panel) {
    this.panel = panel;
    panel.fields.prompt.labels[0].after(template("images"));
    this.list = panel.find(".images ul");
    const input = panel.find(".images input");
    input.addEventListener("change", () => {
      this.#add([...input.files]);
      input.value = "";
    });
    const take = (event, { files }) => {
      if (panel.root.hidden || !files.length) return;
      event.preventDefault();
      this.#add([...files]);
    };
    document.addEventListener("paste", (event) => take(event, event.clipboardData));
    document.addEventListener("drop", (event) => take(event, event.dataTransfer));
    document.addEventListener("dragover", (event) => {
      if (!panel.root.hidden && event.dataTransfer.types.includes("Files")) event.preventDefault();
    });
    document.addEventListener("model", ({ detail: { sees } }) => {
      this.#sees = sees;
      panel.find(".images").hidden = !sees;
    });
  }

  urls() {
    return Promise.all(this.#held);
  }

  #add(files) {
    this.panel.discard();
    if (!this.#sees) return this.panel.complain("This model reads text only, not images.");
    for (const file of files) {
      const url = dataUrl(file);
      const picture = Object.assign(element("canvas"), { width: THUMBNAIL, height: THUMBNAIL });
      const button = element("button", "quiet", picture, element("span", "", file.name));
      Object.assign(button, { type: "button", title: "Remove", ariaLabel: `Remove ${file.name}` });
      const item = this.list.appendChild(element("li", "", button));
      button.addEventListener("click", () => {
        this.#held.splice(this.#held.indexOf(url), 1);
        item.remove();
        this.panel.discard();
      });
      this.#held.push(url);
      createImageBitmap(file).then((bitmap) => draw(bitmap, picture), () => picture.remove()); // the server judges it
    }
  }
}

function dataUrl(file) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.addEventListener("loadend", () => resolve(reader.result ?? ""));
    reader.readAsDataURL(file);
  });
}

function draw(bitmap, canvas) {
  const scale = THUMBNAIL / Math.max(bitmap.width, bitmap.height);
  const [width, height] = [bitmap.width * scale, bitmap.height * scale];
  canvas.getContext("2d").drawImage(bitmap, (THUMBNAIL - width) / 2, (THUMBNAIL - height) / 2, width, height);
}
