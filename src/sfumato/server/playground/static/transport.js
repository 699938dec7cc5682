// The play button, the slider and the choice of speed. The owner says what a position means.

export class Transport {
  playing = false;
  #ticking = false;

  /** `owner.show()` draws `position`. `owner.advance(milliseconds)` moves it on, and says whether there is more. */
  constructor(stage, speeds, owner) {
    Object.assign(this, { stage, owner });
    [this.button, this.slider, this.speed] = stage.querySelector(".transport").children;
    this.speed.append(...speeds.map(([label, value]) => new Option(label, value)));
    this.slider.addEventListener("input", () => this.seek(this.slider.valueAsNumber));
    this.button.addEventListener("click", () => (this.playing ? this.pause() : this.play()));
    this.reset();
  }

  reset() {
    this.pause();
    this.position = this.slider.value = this.slider.max = 0;
    this.button.disabled = this.slider.disabled = true;
    this.slider.ariaValueText = null;
    this.#tint();
  }

  get end() {
    return Number(this.slider.max);
  }

  set end(position) {
    this.slider.max = position;
    this.button.disabled = this.slider.disabled = false;
    this.#tint();
  }

  moveTo(position) {
    this.position = this.slider.value = Math.min(position, this.end);
    this.#tint();
    this.owner.show();
  }

  seek(position) {
    this.pause();
    this.moveTo(position);
  }

  pause() {
    this.#setPlaying(false);
  }

  play() {
    if (this.end && this.position >= this.end) this.moveTo(0);
    this.#setPlaying(true);
    if (!this.#ticking) this.#tick(performance.now());
  }

  /** The stage gets a `playback` event for each change. */
  #setPlaying(playing) {
    if (playing === this.playing) return;
    this.playing = playing;
    this.button.ariaLabel = playing ? "Pause" : "Play";
    this.stage.dispatchEvent(new Event("playback"));
  }

  #tint() {
    this.slider.style.setProperty("--played", `${(100 * this.position) / (this.end || 1)}%`);
  }

  #tick(then) {
    this.#ticking = true;
    requestAnimationFrame(() => {
      const now = performance.now();
      if (this.playing && !this.owner.advance(now - then)) this.pause();
      if (this.playing) this.#tick(now);
      else this.#ticking = false;
    });
  }
}
