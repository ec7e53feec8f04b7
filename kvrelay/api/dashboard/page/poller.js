// Polls with one refresh in flight at a time, except while the tab is hidden or the user has paused.

export class Poller {
  #refresh;
  #timer;
  #paused = false;
  #busy = false;
  #askedMeanwhile = false;

  /** `refresh` returns the milliseconds until the next refresh, or null to wait for a call to `now`. */
  constructor(refresh) {
    this.#refresh = refresh;
    document.addEventListener("visibilitychange", () => this.now());
  }

  get paused() {
    return this.#paused;
  }

  set paused(paused) {
    this.#paused = paused;
    this.now();
  }

  async now() {
    clearTimeout(this.#timer);
    this.#askedMeanwhile = this.#busy;
    if (this.#busy || this.#paused || document.hidden) return;
    this.#busy = true;
    const waitMs = await this.#refresh().finally(() => (this.#busy = false));
    if (this.#askedMeanwhile) this.now();
    else if (waitMs !== null) this.#timer = setTimeout(() => this.now(), waitMs);
  }
}
