// Tables of jobs. The service leaves out the names of other users' jobs, and refuses their pages.

import { href } from "../address.js";
import { element } from "../dom.js";
import { clock, counted, expectedStart, number, span } from "../wording.js";
import { badge, link, named, table } from "./layout.js";

/** The most nodes that a row names. */
export const SEATS = 3;

export const jobLink = (id) => link(href(["jobs", id]), id);

export function jobTable(state, page, me, whenEmpty) {
  const { time } = page;
  const who = [
    ["Job", "name first", (job) => named(me.admin || job.user === me.user ? jobLink(job.id) : job.id, job.name)],
    ["User", "name", (job) => named(job.user, job.team !== job.user && job.team)],
    ["GPUs", "number", (job) => number(job.gpus)],
  ];
  const columns = {
    waiting: [
      ...who,
      ["Place", "number", (job) => job.id in page.places && number(page.places[job.id])],
      ["Submitted", "number", (job) => `${span(time - job.submit_time)} ago`],
      ["Expected start", "short", (job) => (job.phase === "waiting" ? expectedStart(job, time) : badge(job.phase))],
      ["Why", "long", (job) => job.reason],
    ],
    running: [
      ...who,
      ["State", "short", (job) => named(badge(job.phase), job.managed ? job.restarts > 0 && counted(job.restarts, "restart") : "another scheduler's")],
      ["Since", "short", (job) => job.start_time !== null && clock(job.start_time, time)],
      ["Where", "long", (job) => named(place(job, page.node_counts[job.id]), job.reason)],
    ],
    ended: [
      ...who,
      ["State", "short", (job) => badge(job.phase)],
      ["Ended", "short", (job) => clock(job.end_time, time)],
      ["Waited", "number", (job) => span((job.start_time ?? job.end_time) - job.submit_time)],
      ["Took", "number", (job) => job.start_time !== null && span(job.end_time - job.start_time)],
      ["Why", "long", (job) => job.reason],
    ],
  };
  return table(columns[state], page.jobs, (job) => `${job.id} ${job.submit_time}`, whenEmpty);
}

const indexes = (all) => (all.length > 2 && all.at(-1) - all[0] === all.length - 1 ? `${all[0]}–${all.at(-1)}` : all.join(", "));

/** Its cluster, and the first `most` of its `count` nodes. */
export function place(job, count, most = SEATS) {
  const nodes = [...new Set(job.seats.map((seat) => seat.node))].slice(0, most);
  if (!nodes.length) return job.cluster;
  const links = nodes.map((node, index) => [index > 0 && ", ", link(href(["nodes", job.cluster, node]), node)]);
  const { devices } = job.seats[0];
  const onOneNode = job.seats.length === 1 && devices.length > 0 && ` (GPU ${indexes(devices)})`;
  return element("span", {}, `${job.cluster}: `, links, count > nodes.length ? ` and ${number(count - nodes.length)} more` : onOneNode);
}
