// Shows why the router chose a request's workers, and compares its prediction with the measured times.

import { element, row, table } from "./dom.js";
import { NOTHING, count, counted, duration, size } from "./format.js";

const PARTS = ["queue", "prefill", "restore"];
// The queue lane also counts time in the gateway, which is not predicted, so the report's `queue` has another name here.
const PART_NAMES = { queue: "wait for workers", prefill: "prefill", restore: "restore" };
const SOURCES = { resident: "resident", kv: "as KV cache", hidden: "as hidden states", computed: "computed" };

export const sumMs = (times) => PARTS.reduce((sum, part) => sum + times[part], 0);

export const isComplete = (attempt) => PARTS.every((part) => part in attempt.actual_ms);

export function workersOf(attempt) {
  return [...new Set([...attempt.prefill_workers, attempt.decode_worker].filter(Boolean))].join(" → ");
}

export function decisions(request) {
  const unlisted = request.moves - request.attempts.filter((attempt) => attempt.interruption).length;
  return [
    unlisted > 0 && element("p", { class: "quiet" }, `After ${counted(unlisted, "earlier move")}:`),
    request.attempts.map(decision),
    request.problem && element("p", { class: "problem" }, `${request.state}: ${request.problem}`),
  ];
}

function decision(attempt) {
  const reasons = attempt.reason.split("; ").map((reason) => element("li", {}, reason));
  const summary = element(
    "div",
    {},
    element("p", {}, element("b", {}, attempt.route), ` on ${workersOf(attempt)}`),
    element("ul", { class: "reasons" }, reasons),
    attempt.report && element("p", { class: "quiet" }, stateSources(attempt.report)),
    attempt.interruption && element("p", { class: "warning" }, `It moved: ${attempt.interruption}`),
  );
  return element("div", { class: "decision" }, summary, comparison(attempt));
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
