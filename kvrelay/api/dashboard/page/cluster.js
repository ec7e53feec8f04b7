// The tables of workers and links.

import { byId, element, row, table, update } from "./dom.js";
import { NOTHING, count, counted, duration, percent, rate, size } from "./format.js";

const SILENT_STATES = ["dead", "unresponsive"];

export function showWorkers({ workers, block_tokens: blockTokens }) {
  const ready = workers.filter((worker) => worker.state === "ready").length;
  const headings = ["Worker", "Role", "State", "Queue", "Batch", "KV cache: in use and kept"];
  const rows = workers.map((worker) => workerRow(worker, blockTokens));
  update(byId("workers-summary"), workers.length > 0 && `${ready} of ${workers.length} ready`);
  update(byId("workers"), rows.length ? table(headings, rows) : empty("No worker has joined yet."));
}

export function showLinks({ links }) {
  const slowest = Math.min(...links.map((link) => link.bytes_per_s));
  const headings = ["Link", "Transport", "Measured", "Latency", "Moved"];
  update(byId("links-summary"), links.length > 1 && `${count(links.length)}, the slowest at ${rate(slowest)}`);
  update(byId("links"), links.length ? table(headings, links.map(linkRow)) : empty("No workers are linked."));
}

function workerRow(worker, blockTokens) {
  const silent = SILENT_STATES.includes(worker.state);
  const precision = `weights in ${worker.quantization || worker.dtype}; KV cache in ${worker.kv_cache_dtype}`;
  const place = `${worker.node}, pid ${worker.pid}: ${worker.device}, ${worker.kernels} kernels; ${precision}`;
  return row(worker.id, [
    element("b", { title: place }, worker.id),
    element("span", { class: `role ${worker.role}` }, worker.role),
    element("span", { class: `state ${worker.state}` }, worker.state),
    silent ? NOTHING : count(worker.prompts),
    silent ? NOTHING : count(worker.streams),
    silent ? NOTHING : [poolFill(worker, blockTokens), worker.tiers.map(tierFill)],
  ]);
}

function poolFill({ blocks_held: held, blocks_cached: cached, blocks_total: total }, blockTokens) {
  const title = `${count(held * blockTokens)} tokens in use and ${count(cached * blockTokens)} kept for reuse`;
  return fill("pool", held / total, cached / total, counted(total * blockTokens, "token"), title);
}

function tierFill(tier) {
  const title = `${counted(tier.tokens, "token")}, read at ${rate(tier.bytes_per_s)}`;
  const whole = `${size(tier.capacity_bytes)} ${tier.name}`;
  return [fill(tier.name, 0, tier.bytes / tier.capacity_bytes, whole, title), note(tier.problem)];
}

function fill(key, heldShare, keptShare, whole, title) {
  const part = (kind, share) => element("i", { class: kind, style: { width: percent(share) } });
  const parts = [part("held", heldShare), part("kept", keptShare)];
  return element(
    "div",
    { class: "fill", "data-key": key, title },
    element("span", { class: "gauge", role: "img", "aria-label": title }, parts),
    element("span", { class: "quiet" }, `${count(100 * (heldShare + keptShare))}% of ${whole}`),
  );
}

function linkRow(link) {
  const name = `${link.source} → ${link.target}`;
  const transport = [element("code", {}, link.transport), note(link.fallback)];
  return row(name, [name, transport, rate(link.bytes_per_s), duration(link.latency_s * 1000), size(link.wire_bytes)]);
}

function note(text) {
  return text && element("div", { class: "warning" }, text);
}

function empty(text) {
  return element("p", { class: "empty" }, text);
}
