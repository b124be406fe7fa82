// Figures as words, as the report writes them.

const digits = (least, most) => new Intl.NumberFormat("en", { minimumFractionDigits: least, maximumFractionDigits: most }).format;
const [tenths, whole] = [digits(1, 1), digits(0, 0)];

export const number = digits(0, 3);
export const rounded = digits(0, 1);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);
export const facts = (...each) => each.filter(Boolean).join(" · ");
export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}${text.endsWith(".") ? "" : "."}`;
export const waits = (job) => job.phase === "waiting" || job.phase === "held";

export function money(amount, currency) {
  const places = amount && amount < 1000 ? 2 : 0;
  return amount.toLocaleString("en", { style: "currency", currency, minimumFractionDigits: places, maximumFractionDigits: places });
}

export function span(seconds) {
  if (seconds >= 3 * 86400) return `${tenths(seconds / 86400)} days`;
  if (seconds >= 5400) return `${tenths(seconds / 3600)} h`;
  if (seconds >= 120) return `${whole(seconds / 60)} min`;
  return `${whole(Math.max(0, seconds))} s`;
}

export function clock(time, now) {
  const date = new Date(time * 1000);
  const today = date.toDateString() === new Date(now * 1000).toDateString();
  return today ? date.toLocaleTimeString("en-GB") : date.toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
}

/** Such as "in 5 min to 2.0 h". */
export function expectedStart(job, now) {
  if (job.expected_start === null) return "unknown";
  const [from, to] = [job.expected_start_earliest, job.expected_start_latest].map((time) => (time ?? job.expected_start) - now);
  if (to < 1) return "now";
  if (from < 1) return `within ${span(to)}`;
  return span(from) === span(to) ? `in ${span(to)}` : `in ${span(from)} to ${span(to)}`;
}

export const ABOUT_RANGES = "Most jobs start inside their range, which is learned from how earlier waits ended.";
