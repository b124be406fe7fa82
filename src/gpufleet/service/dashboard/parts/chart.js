// A team's GPUs over time. Its labels are outside the drawing, which stretches to any width.

import { element } from "../dom.js";
import { clock, rounded, span, sum } from "../wording.js";
import { key } from "./gpus.js";

export const chartKey = () => key([["held", "var(--accent)"], ["quota", "var(--quota-swatch)"], ["waiting", "var(--amber)"], ["not measured", "var(--faint)"]]);

export function teamChart({ held, waiting, quota }, { start, step, time }) {
  const measured = held.filter((value) => value !== null);
  const summary = measured.length
    ? `It held ${rounded(sum(measured, Number) / measured.length)} GPUs on average, and ${rounded(Math.max(...measured))} in its busiest ${span(step)}.`
    : "Nothing has been measured yet.";
  const onpointermove = ({ clientX, currentTarget }) => {
    const { left, width } = currentTarget.querySelector("svg").getBoundingClientRect();
    const at = Math.min(held.length - 1, Math.max(0, Math.floor(((clientX - left) / width) * held.length)));
    const values = held[at] === null ? "not measured" : `${rounded(held[at])} held, ${rounded(waiting[at])} waiting`;
    currentTarget.querySelector(".pointed").textContent = `${clock(start + at * step, time)}: ${values}`;
  };
  const onpointerleave = ({ currentTarget }) => currentTarget.querySelector(".pointed").replaceChildren();
  // The waiting GPUs have a scale of their own, since a long queue would flatten the rest.
  return element(
    "figure",
    { onpointermove, onpointerleave },
    plot("held", held, quota),
    plot("waiting", waiting, []),
    element("div", { class: "times note" }, element("span", {}, clock(start, time)), element("span", {}, "now")),
    element("figcaption", { class: "note" }, element("span", { class: "pointed", "data-keep": true }), element("span", {}, summary)),
  );
}

function plot(kind, values, marks) {
  const top = Math.max(1, Math.ceil(Math.max(...values, ...marks)));
  const y = (value) => (100 - (98 * value) / top).toFixed(1);
  const path = (name, series, draw) => element("path", { class: name, d: series.map(draw).join("") });
  const drawing = element(
    "svg",
    { viewBox: `0 0 ${values.length} 100`, preserveAspectRatio: "none", "aria-hidden": "true" },
    path("gap", values, (value, x) => (value === null ? `M${x} 0h1V100h-1z` : "")),
    path("area", values, (value, x) => (value ? `M${x} ${y(value)}h1V100h-1z` : "")),
    path("quota", marks, (value, x) => (value ? `${marks[x - 1] ? "V" : `M${x} `}${y(value)}h1` : "")),
  );
  return element("div", { class: `plot ${kind}` }, element("span", { class: "note" }, rounded(top)), drawing);
}
