// The list of recent requests. A row that is open, focused or selected stays, even once the gateway has forgotten it.

import { decisions, isComplete, sumMs, workersOf } from "./decisions.js";
import { byId, element, update } from "./dom.js";
import { NOTHING, count, counted, duration, timeOfDay } from "./format.js";
import { LANES, extentMs, lanes, strip } from "./timeline.js";

const HEADINGS = ["Arrived", "State", "Route", "Tokens", "Timeline", "Predicted wait", "Actual wait", "Total"];
const WAITS = "Queue, prefill and restore together";

export class RequestList {
  #requests = [];
  #showsTenants = false;

  constructor() {
    const key = (kind, name) => element("li", {}, element("i", { class: kind }), name);
    update(byId("legend"), LANES.map((lane) => key(`bar ${lane}`, lane)), [
      key("bar queue awaited", "not yet reported"),
      key("mark predicted", "predicted start of decode"),
      key("mark moved", "moved to other workers"),
    ]);
    byId("zoom").addEventListener("change", () => this.#draw(new Map()));
  }

  /** Returns the ids of running requests that the user is looking at. */
  get followed() {
    const rows = this.#rows();
    return this.#requests.filter(({ id, state }) => state === "running" && isHeld(rows.get(id))).map(({ id }) => id);
  }

  show(requests, showsTenants) {
    const rows = this.#rows();
    const listed = new Set(requests.map(({ id }) => id));
    const held = this.#requests.filter(({ id }) => !listed.has(id) && isHeld(rows.get(id)));
    const final = this.#requests.filter(({ state }) => state !== "running");
    // The gateway recomputes a running request's arrival time. Keep the first value, so that rows never swap.
    const arrivals = new Map(this.#requests.map((request) => [request.id, request.arrived_unix_s]));
    this.#requests = [...requests, ...held.map(markUnknown)]
      .map((request) => ({ ...request, arrived_unix_s: arrivals.get(request.id) ?? request.arrived_unix_s }))
      .sort((one, other) => other.arrived_unix_s - one.arrived_unix_s);
    this.#showsTenants = showsTenants;
    this.#draw(new Map(final.filter(({ state }) => state !== "unknown").map(({ id }) => [id, rows.get(id)])));
  }

  clear() {
    this.#requests = [];
    this.#draw(new Map());
  }

  #rows() {
    return new Map([...byId("requests").querySelectorAll("details")].map((row) => [row.dataset.key, row]));
  }

  #draw(finalRows) {
    const heading = (text) => element("span", { title: text.endsWith("wait") && WAITS }, text);
    const rows = this.#requests.map((request) => finalRows.get(request.id) ?? this.#row(request));
    const head = element("div", { class: "columns headings" }, HEADINGS.map(heading));
    update(byId("requests"), rows.length ? [head, rows] : element("p", { class: "empty" }, "No requests yet."));
  }

  #row(request) {
    const extent = extentMs(request, byId("zoom").checked);
    const attempt = request.attempts.at(-1);
    const tenant = this.#showsTenants && request.tenant !== "anonymous" && ` ${request.tenant}`;
    const cells = [
      [timeOfDay(request.arrived_unix_s), element("span", { class: "quiet" }, tenant)],
      element("span", { class: `state ${request.state}` }, request.state),
      attempt ? routeOf(request, attempt) : "waiting",
      `${count(request.prompt_tokens)} + ${count(request.output_tokens)}`,
      strip(request, extent),
      attempt ? duration(sumMs(attempt.predicted_ms)) : NOTHING,
      attempt && isComplete(attempt) ? duration(sumMs(attempt.actual_ms)) : NOTHING,
      duration(request.duration_ms),
    ];
    return element(
      "details",
      { "data-key": request.id },
      element("summary", { class: "columns" }, cells.map((cell) => element("span", {}, cell))),
      element("div", { class: "expanded" }, detailsOf(request, extent)),
    );
  }
}

export function detailsOf(request, extent) {
  const facts = [
    request.adapter && `adapter ${request.adapter}`,
    request.ttft_ms !== null && `TTFT ${duration(request.ttft_ms)}`,
    request.tpot_ms !== null && `TPOT ${duration(request.tpot_ms)}`,
    request.choices > 1 && `the first of ${counted(request.choices, "answer")} is drawn`,
  ];
  const caption = [element("code", {}, request.id), facts.filter(Boolean).map((fact) => ` · ${fact}`)];
  return [element("p", { class: "quiet" }, caption), lanes(request, extent), element("div", {}, decisions(request))];
}

/** Marks a running request that the gateway no longer lists, as happens after a restart. */
function markUnknown(request) {
  return request.state === "running" ? { ...request, state: "unknown" } : request;
}

function routeOf(request, attempt) {
  const moved = request.moves > 0 && element("span", { class: "warning" }, " moved");
  return [element("b", {}, attempt.route), moved, element("span", { class: "quiet" }, ` ${workersOf(attempt)}`)];
}

function isHeld(row) {
  if (!row) return false;
  const selection = getSelection();
  const selected = !selection.isCollapsed && selection.containsNode(row, true);
  return row.open || selected || row.contains(document.activeElement);
}
