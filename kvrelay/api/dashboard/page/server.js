// Makes every call to the gateway, with the API key. URLs are relative, so that the page works behind a proxy.

const KEY_ITEM = "kvrelay-key";
const SNAPSHOT_TIMEOUT_MS = 10_000;

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export class Server {
  #key = inStorage((storage) => storage.getItem(KEY_ITEM)) ?? "";

  get hasKey() {
    return this.#key !== "";
  }

  useKey(key) {
    this.#key = key;
    inStorage((storage) => (key ? storage.setItem(KEY_ITEM, key) : storage.removeItem(KEY_ITEM)));
  }

  /** `followed` are the ids of requests to include even if newer ones fill the list. */
  async snapshot(followed) {
    const query = new URLSearchParams(followed.map((id) => ["follow", id]));
    const signal = AbortSignal.timeout(SNAPSHOT_TIMEOUT_MS);
    return (await this.#call(`dashboard/snapshot?${query}`, { signal })).json();
  }

  /** Returns the request's id, and its answer in chunks, each with `text` and `finishReason`. */
  async generate(prompt, asChat, options, signal) {
    const input = asChat ? { messages: [{ role: "user", content: prompt }] } : { prompt };
    const response = await this.#call(asChat ? "v1/chat/completions" : "v1/completions", {
      method: "POST",
      headers: { "content-type": "application/json" },
      body: JSON.stringify({ ...input, ...options, stream: true }),
      signal,
    });
    return { id: response.headers.get("x-request-id"), chunks: chunksOf(response) };
  }

  async #call(url, options) {
    const headers = { ...options.headers, ...(this.hasKey && { authorization: `Bearer ${this.#key}` }) };
    const response = await fetch(url, { ...options, headers });
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    throw new Refusal(body?.error?.message ?? `the server answered ${response.status}`, response.status);
  }
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) throw new Error("the stream ended before the answer did");
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const { error, choices } = JSON.parse(data);
      if (error) throw new Refusal(error.message, response.status);
      const [choice] = choices;
      yield { text: choice.delta?.content ?? choice.text ?? "", finishReason: choice.finish_reason };
    }
  }
}

function inStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // Storage is blocked, so the key lasts only until a reload.
  }
}
