// Sends a prompt through the public API, and shows its answer beside its timeline.

import { byId, element, update } from "./dom.js";
import { counted } from "./format.js";
import { detailsOf } from "./requests.js";
import { Refusal } from "./server.js";
import { extentMs } from "./timeline.js";

export class PromptBox {
  #server;
  #onSend;
  #onChange;
  #asChat = false;
  #underWay = null;
  #id = null;
  #request = null;

  /** `onSend` is called when the user sends a prompt, and `onChange` when its request begins or ends. */
  constructor(server, { onSend, onChange }) {
    this.#server = server;
    this.#onSend = onSend;
    this.#onChange = onChange;
    const form = byId("prompt-form");
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.#underWay) this.#send();
    });
    byId("send").addEventListener("click", (event) => {
      // The first click of a double click swaps Send and Stop, so the second would undo it.
      const repeated = event.detail > 1;
      if (repeated || this.#underWay) event.preventDefault();
      if (!repeated) this.#underWay?.abort();
    });
    byId("prompt").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      form.requestSubmit();
    });
    document.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing) this.#underWay?.abort();
    });
    byId("zoom").addEventListener("change", () => this.#draw());
    this.#draw();
  }

  get sending() {
    return this.#underWay !== null;
  }

  get followed() {
    return this.#id ? [this.#id] : [];
  }

  show({ requests, has_chat_template: asChat }) {
    this.#asChat = asChat;
    this.#request = requests.find(({ id }) => id === this.#id) ?? this.#request;
    update(byId("prompt-kind"), asChat ? "as a chat message" : "as text to continue");
    this.#draw();
  }

  /** Clears the previous user's prompt and answer. */
  forget() {
    this.#underWay?.abort();
    byId("prompt-form").reset();
    this.#clearAnswer();
  }

  #clearAnswer() {
    this.#id = this.#request = null;
    for (const id of ["answer", "answer-end", "prompt-problem"]) update(byId(id));
    this.#draw();
  }

  async #send() {
    this.#clearAnswer();
    this.#onSend();
    const { signal } = (this.#underWay = new AbortController());
    const options = {
      max_tokens: byId("max-tokens").valueAsNumber,
      temperature: byId("temperature").value ? byId("temperature").valueAsNumber : undefined,
      kvrelay: { route: byId("route").value, restore: byId("restore").value },
    };
    update(byId("send"), "Stop");
    try {
      const { id, chunks } = await this.#server.generate(byId("prompt").value, this.#asChat, options, signal);
      this.#id = id;
      this.#onChange();
      if ((await write(chunks)) === "length") {
        update(byId("answer-end"), `The answer was cut off at its limit of ${counted(options.max_tokens, "token")}.`);
      }
    } catch (error) {
      const problem = error instanceof Refusal ? error.message : `The connection failed: ${error.message}`;
      if (!signal.aborted) update(byId("prompt-problem"), problem);
    }
    this.#underWay = null;
    update(byId("send"), "Send");
    this.#onChange();
  }

  #draw() {
    const request = this.#request;
    const hint = element("p", { class: "empty" }, "The request's timeline is drawn here as it runs.");
    update(byId("details"), request ? detailsOf(request, extentMs(request, byId("zoom").checked)) : hint);
  }
}

/** Shows the answer as it comes, and returns its finish reason. */
async function write(chunks) {
  const box = byId("answer");
  const text = box.appendChild(new Text());
  let finishReason = null;
  for await (const chunk of chunks) {
    const atTheEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 4;
    text.appendData(chunk.text);
    finishReason = chunk.finishReason ?? finishReason;
    if (atTheEnd) box.scrollTop = box.scrollHeight;
  }
  return finishReason;
}
