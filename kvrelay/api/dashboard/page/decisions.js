// Why a request went where it did, and how the scheduler's prediction held up.

import { element, row, table } from "./dom.js";
import { NOTHING, count, counted, duration, size } from "./format.js";

const PARTS = ["queue", "prefill", "restore"];
// The queue lane also counts time in the gateway, which is not predicted, so the report's `queue` has another name here.
const PART_NAMES = { queue: "wait for workers", prefill: "prefill", restore: "restore" };
const SOURCES = { resident: "resident", kv: "as K and V", hidden: "as hidden states", computed: "computed" };

export const sumMs = (times) => PARTS.reduce((sum, part) => sum + times[part], 0);

export const isComplete = (leg) => PARTS.every((part) => part in leg.actual_ms);

export function workersOf(leg) {
  return [...new Set([leg.prefill_worker, leg.decode_worker].filter(Boolean))].join(" → ");
}

export function decisions(request) {
  const unlisted = request.moves - request.legs.filter((leg) => leg.interruption).length;
  return [
    unlisted > 0 && element("p", { class: "quiet" }, `After ${counted(unlisted, "earlier move")}:`),
    request.legs.map(decision),
    request.problem && element("p", { class: "problem" }, `${request.state}: ${request.problem}`),
  ];
}

function decision(leg) {
  const reasons = leg.reason.split("; ").map((reason) => element("li", {}, reason));
  const story = element(
    "div",
    {},
    element("p", {}, element("b", {}, leg.route), ` on ${workersOf(leg)}`),
    element("ul", { class: "reasons" }, reasons),
    leg.report && element("p", { class: "quiet" }, stateSources(leg.report)),
    leg.interruption && element("p", { class: "warning" }, `It moved: ${leg.interruption}`),
  );
  return element("div", { class: "decision" }, story, comparison(leg));
}

function stateSources({ tokens, loaded, wire_bytes: wireBytes }) {
  const listed = (counts, words) =>
    Object.entries(counts).flatMap(([name, number]) => (number ? [`${count(number)} ${words(name)}`] : []));
  return [
    `Prompt tokens: ${listed(tokens, (name) => SOURCES[name]).join(", ")}`,
    ...listed(loaded, (tier) => `loaded from ${tier}`),
    ...(wireBytes ? [`${size(wireBytes)} moved`] : []),
  ].join(" · ");
}

function comparison({ predicted_ms: predicted, actual_ms: actual }) {
  const line = (part) => {
    const overMs = actual[part] - predicted[part];
    const off = Math.abs(overMs) >= 0.05 ? `${overMs < 0 ? "−" : "+"}${duration(Math.abs(overMs))}` : NOTHING;
    return row(part, [PART_NAMES[part], duration(predicted[part]), duration(actual[part]), off]);
  };
  return table(["Part", "Predicted", "Actual", "Off by"], PARTS.map(line));
}
