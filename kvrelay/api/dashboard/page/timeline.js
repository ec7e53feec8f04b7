// Draws a request's bars in lanes, on a time axis of its own.

import { element } from "./dom.js";
import { counted, duration, percent } from "./format.js";

export const LANES = ["queue", "prefill", "transfer", "projection", "recompute", "decode"];
const ZOOM_MARGIN = 1.15;

/** Returns the milliseconds that the axis covers: the whole request, or until just after decoding began. */
export function extentMs(request, zoomed) {
  const decodingMs = request.bars.find((bar) => bar.lane === "decode")?.start_ms ?? Infinity;
  const untilMs = ZOOM_MARGIN * Math.max(decodingMs, request.attempts[0]?.predicted_decoding_ms ?? 0);
  return Math.max(0.01, Math.min(request.duration_ms, zoomed ? untilMs : Infinity));
}

/** Draws all lanes in the height of one line. */
export function strip(request, extent) {
  const label = `Timeline: ${usedLanes(request).join(", ")}`;
  const bars = request.bars.map((bar) => drawBar(bar, extent));
  return element("span", { class: "track strip", role: "img", "aria-label": label }, bars, marks(request, extent));
}

export function lanes(request, extent) {
  const lane = ([name, worker]) => {
    const bars = request.bars.filter((bar) => bar.lane === name && (!worker || bar.worker === worker));
    return element(
      "div",
      { class: "lane", "data-key": worker ? `${name} ${worker}` : name },
      element("span", {}, name),
      element("span", { class: "track" }, bars.map((bar) => drawBar(bar, extent)), marks(request, extent)),
      element("span", { class: "total" }, duration(bars.reduce((sum, bar) => sum + bar.end_ms - bar.start_ms, 0))),
      element("span", { class: "quiet where" }, placeOf(bars)),
    );
  };
  const ticks = [0, 0.5, 1].map((share) => element("span", {}, share ? duration(share * extent) : "0"));
  const axis = element("div", { class: "lane", "data-key": "axis" }, element("span", { class: "axis quiet" }, ticks));
  const rows = usedLanes(request).flatMap((name) => workersWithRows(request, name).map((worker) => [name, worker]));
  return element("div", { class: "lanes" }, rows.map(lane), axis);
}

// The stages of a pipelined prefill overlap in time, so each worker gets a row of its own.
function workersWithRows(request, name) {
  const isPipelined = name === "prefill" && request.attempts.some((attempt) => attempt.prefill_workers.length > 1);
  return isPipelined ? [...new Set(request.bars.filter((bar) => bar.lane === name).map((bar) => bar.worker))] : [""];
}

function usedLanes(request) {
  return LANES.filter((name) => request.bars.some((bar) => bar.lane === name));
}

function drawBar(bar, extent) {
  if (bar.start_ms > extent) return null;
  const widthMs = Math.min(bar.end_ms, extent) - bar.start_ms;
  return element("i", {
    class: `bar ${bar.lane}${bar.measured ? "" : " awaited"}`,
    title: `${bar.lane}, ${duration(bar.end_ms - bar.start_ms)} from ${duration(bar.start_ms)} ${placeOf([bar])}`,
    style: { left: percent(bar.start_ms / extent), width: percent(widthMs / extent) },
  });
}

function marks(request, extent) {
  const mark = (kind, ms, title) =>
    ms <= extent && element("i", { class: `mark ${kind}`, title, style: { left: percent(ms / extent) } });
  return request.attempts.map((attempt) => [
    mark("predicted", attempt.predicted_decoding_ms, `predicted to decode from ${duration(attempt.predicted_decoding_ms)}`),
    attempt.interruption && mark("moved", attempt.ended_ms, attempt.interruption),
  ]);
}

function placeOf(bars) {
  const named = (field) => [...new Set(bars.map((bar) => bar[field]).filter(Boolean))].join(" and ");
  const tokens = bars.reduce((sum, bar) => sum + bar.tokens, 0);
  const place = named("source") ? `from ${named("source")}` : named("worker") && `on ${named("worker")}`;
  return [tokens && counted(tokens, "token"), place].filter(Boolean).join(" ");
}
