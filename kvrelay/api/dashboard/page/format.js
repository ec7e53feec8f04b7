// Formats quantities for display, in the same units as `kvrelay status`.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const THREE_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const TIME_OF_DAY = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });

export const NOTHING = "–";

export const count = (number) => WHOLE.format(number);

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const percent = (share) => `${(100 * share).toFixed(3)}%`;

export const timeOfDay = (unixS) => TIME_OF_DAY.format(unixS * 1000);

export function duration(ms) {
  if (ms === null || ms === undefined) return NOTHING;
  if (ms >= 999.5) return `${THREE_DIGITS.format(ms / 1000)} s`;
  return `${THREE_DIGITS.format(Math.round(ms * 10) / 10)} ms`;
}

export function rate(bytesPerS) {
  const bits = 8 * bytesPerS;
  return bits >= 999.5e6 ? `${THREE_DIGITS.format(bits / 1e9)} Gbit/s` : `${THREE_DIGITS.format(bits / 1e6)} Mbit/s`;
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${THREE_DIGITS.format(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
