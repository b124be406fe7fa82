// GPUs in the colours of those who hold them.

import { href } from "../address.js";
import { element } from "../dom.js";
import { counted, number, sum } from "../wording.js";
import { note } from "./layout.js";

const COLOURS = Array.from({ length: 6 }, (_, index) => `var(--owner-${index})`);
const MARKS = { "+": "var(--others)", "!": "var(--foreign)", ".": "var(--idle)", "#": "var(--closed)" };
const colours = new Map(); // kept from one answer to the next, so that a team keeps its colour

export const heldOn = (node) => sum(node.used, (used) => Math.min(1, used));
export const colourOf = (owner) => (owner === null ? MARKS["!"] : (colours.get(owner) ?? MARKS["+"]));

/** The largest owners get a colour each, and keep it while they are among `owners`. */
export function dealColours(owners) {
  for (const owner of colours.keys()) if (!owners.includes(owner)) colours.delete(owner);
  const free = COLOURS.filter((colour) => ![...colours.values()].includes(colour));
  for (const owner of owners) if (free.length && !colours.has(owner)) colours.set(owner, free.shift());
}

export function legend(owners) {
  const entries = [
    ...[...colours].map(([owner, colour]) => [owner || "no team", colour]),
    owners.length > colours.size && ["other teams", MARKS["+"]],
    ["other schedulers", MARKS["!"]],
    ["idle", MARKS["."]],
    ["closed", MARKS["#"]],
  ];
  return key(entries.filter(Boolean));
}

/** From pairs of a name and its colour. */
export function key(entries) {
  const item = ([name, background]) => element("span", {}, element("i", { class: "swatch", style: { background } }), name);
  return element("div", { class: "legend note" }, entries.map(item));
}

/** Colours side by side, from pairs of a colour and its share of the whole. */
function stripes(direction, parts) {
  let from = 0;
  const stops = parts.map(([colour, share]) => `${colour} ${100 * from}% ${100 * (from += share)}%`);
  return `linear-gradient(${direction}, ${stops.join(", ")})`;
}

/** A cell for each GPU, divided among the jobs that share it. */
export function gpuCells(node, holders) {
  const weight = (job) => Math.min(1, holders[job].gpus || 1);
  const cells = node.jobs.map((jobs, gpu) => {
    const used = Math.min(1, node.used[gpu]);
    const held = jobs.map((job) => [colourOf(holders[job].owner), (used * weight(job)) / sum(jobs, weight)]);
    const background = stripes("to top", [...held, [MARKS[node.closed ? "#" : "."], 1 - used]]);
    return element("i", { title: `GPU ${gpu}: ${jobs.join(", ") || "idle"}`, style: { background } });
  });
  return element("div", { class: "gpus", role: "img", "aria-label": `${number(heldOn(node))} of ${counted(cells.length, "GPU")} held` }, cells);
}

const leaf = (name, nodes) => element("div", { class: "leaf" }, name && note(name), element("div", { class: "nodes" }, nodes));

/** A small cluster, in which each node has its name. */
export function nodeCards(nodes, holders) {
  const cardOf = (node) =>
    element(
      "a",
      { class: node.closed ? "node closed" : "node", href: href(["nodes", node.cluster, node.name]), title: node.closed, "data-key": node.name },
      element("span", {}, node.name),
      gpuCells(node, holders),
    );
  const leaves = [...new Set(nodes.map((node) => node.leaf))];
  return element("div", { class: "leaves" }, leaves.map((name) => leaf(name, nodes.filter((node) => node.leaf === name).map(cardOf))));
}

/** A large cluster, in which a node is one small strip. A click lists the nodes from that one on. */
export function nodeStrips(cluster, leaves, owners, gpuWidth) {
  const colour = (mark) => MARKS[mark] ?? colourOf(owners[mark.charCodeAt(0) - "a".charCodeAt(0)]);
  const strip = (marks) => {
    const parts = (marks.match(/(.)\1*/g) ?? ["."]).map((run) => [colour(run[0]), run.length / (marks.length || 1)]);
    return element("i", { style: { width: `${Math.max(4, gpuWidth * marks.length)}px`, background: stripes("to right", parts) } });
  };
  const onclick = ({ target, currentTarget }) => {
    const offset = [...currentTarget.querySelectorAll("i")].indexOf(target);
    if (offset >= 0) location.hash = href(["nodes"], { cluster, offset });
  };
  const attributes = { class: "leaves dense", role: "img", "aria-label": `The GPUs of ${cluster}, by who holds them`, onclick };
  return element("div", attributes, leaves.map(({ name, nodes }) => leaf(name, nodes.map(strip))));
}
