// The tiles at the top: requests in flight, and each latency's percentiles now and over time.

import { byId, element, update } from "./dom.js";
import { count, counted, duration, percent } from "./format.js";

const TITLES = { ttft: "TTFT", tpot: "TPOT", request: "Whole request" };

export function showLatency({ latencies, running, period_s: periodS, caller }) {
  const minutes = (latencies.request.periods.length * periodS) / 60;
  const finished = latencies.request.overall?.count ?? 0;
  const whose = caller.sees_cluster ? "" : ` of ${caller.tenant}`;
  update(
    byId("latency"),
    tile(
      "running",
      `Requests in flight${whose}`,
      element("strong", {}, count(running)),
      element("p", { class: "quiet" }, `${count(finished)} finished in ${minutes} minutes`),
    ),
    Object.entries(TITLES).map(([measure, title]) => {
      const { overall, periods } = latencies[measure];
      const note = overall ? `median · p95 ${duration(overall.p95_ms)}` : `none in ${minutes} minutes`;
      const figure = element("strong", {}, duration(overall?.p50_ms));
      return tile(measure, title, figure, element("span", { class: "quiet" }, note), chart(periods, periodS));
    }),
  );
}

function tile(key, title, ...content) {
  return element("div", { class: "card tile", "data-key": key }, element("h2", {}, title), content);
}

function chart(periods, periodS) {
  const tallestMs = Math.max(...periods.map((period) => period?.p95_ms ?? 0));
  const part = (kind, ms) => element("i", { class: kind, style: { height: percent(ms / tallestMs) } });
  const column = (period) => {
    if (!period) return element("span");
    const figures = `median ${duration(period.p50_ms)}, p95 ${duration(period.p95_ms)}`;
    const title = `${counted(period.count, "request")}: ${figures}`;
    return element("span", { title }, part("p95", period.p95_ms), part("p50", period.p50_ms));
  };
  const label = `Median and 95th percentile for every ${periodS} seconds`;
  return element("div", { class: "chart", role: "img", "aria-label": label }, periods.map(column));
}
