// Asks for an API key, and forgets it.

import { byId, update } from "./dom.js";

const POSSIBLE_KEY = /^[!-~]+$/;

export class KeyForm {
  #server;

  constructor(server, onChange) {
    this.#server = server;
    const use = (key) => {
      server.useKey(key);
      byId("key").value = "";
      byId("key-form").hidden = true;
      this.#label();
      onChange();
    };
    byId("key-form").addEventListener("submit", (event) => {
      event.preventDefault();
      const key = byId("key").value.trim();
      if (POSSIBLE_KEY.test(key)) use(key);
      else this.ask("That is not a key: a key is printable ASCII with no spaces.");
    });
    byId("change-key").addEventListener("click", () => {
      if (server.hasKey) use("");
      else if (byId("key-form").hidden || document.querySelector("main").hidden) this.ask("");
      else byId("key-form").hidden = true;
    });
    this.#label();
  }

  /** Call this when the server needs a key, or does not know the one that it was given. */
  refused() {
    const problem = this.#server.hasKey ? "This server does not know that key. Check it and try again." : "";
    this.#server.useKey("");
    this.#label();
    if (problem || byId("key-form").hidden) this.ask(problem);
  }

  ask(problem) {
    update(byId("key-problem"), problem);
    byId("key-form").hidden = false;
    byId("key").focus();
  }

  #label() {
    update(byId("change-key"), this.#server.hasKey ? "Forget the key" : "Use a key");
  }
}
