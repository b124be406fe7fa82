// One job: why it waits, who is ahead of it, its attempts, its output and its events.

import { href } from "../address.js";
import { request } from "../api.js";
import { element } from "../dom.js";
import { cancelButton } from "../parts/actions.js";
import { jobTable, place } from "../parts/job-table.js";
import { badge, card, heading, link, note, table, terms } from "../parts/layout.js";
import { Log } from "../parts/log.js";
import { ABOUT_RANGES, clock, counted, expectedStart, money, number, sentence, span, waits } from "../wording.js";

const AHEAD_ROWS = 5;
const NODES_NAMED = 32;

export function job({ path: [, id] }, me) {
  const log = new Log(id);
  let currency = null;
  return async (ask, signal) => {
    const response = await request(`why/${encodeURIComponent(id)}`, {}, { signal });
    const now = Date.parse(response.headers.get("Date")) / 1000; // the reader's clock may be wrong
    const answer = await response.json();
    const { job } = answer;
    const hasRun = job.start_time !== null || answer.attempts.length > 0;
    const [ahead] = await Promise.all([
      answer.ahead_count > 0 && ask("jobs", { everyone: true, state: "waiting", limit: AHEAD_ROWS }),
      hasRun && log.read(job.cluster, signal),
    ]);
    if (job.cost) currency ??= (await ask("overview")).currency;
    const title = `Job ${job.id}`;
    const content = [
      element("header", {}, heading(title, job.name && element("small", {}, ` ${job.name}`)), badge(job.phase), cancelButton(job, me)),
      waits(job) && card("Why it waits", whyItWaits(answer, now)),
      ahead && card("Ahead of it", jobsAhead(answer, ahead, me)),
      card("Details", details(job, now, currency)),
      hasRun && card("Output", log.content()),
      hasRun && card("Attempts", attempts(answer.attempts, now)),
      card("Events", events(answer.story, now)),
    ];
    return { title, content, shown: () => log.show() };
  };
}

function whyItWaits({ job, ahead_count: ahead }, now) {
  const reason = element("p", { class: "lead" }, sentence(job.reason || `it is ${job.phase}`));
  if (job.phase === "held") return reason;
  const isKnown = job.expected_start !== null;
  const outlook = terms(
    ["Expected start", expectedStart(job, now)],
    isKnown && job.expected_start > now && ["Likeliest", clock(job.expected_start, now)],
    ["Ahead of it", ahead ? counted(ahead, "job") : "no job"],
  );
  return [reason, outlook, note(isKnown ? ABOUT_RANGES : "No start can be estimated yet.")];
}

function jobsAhead({ ahead, ahead_count: count }, head, me) {
  const jobs = head.jobs.filter((job) => ahead.includes(job.id));
  const around = link(href(["queue"], { offset: Math.max(0, count - 10) || null }), "See its place in the queue");
  return [jobTable("waiting", { ...head, jobs }, me, "The queue has just changed."), element("p", {}, count > jobs.length && `And ${number(count - jobs.length)} more. `, around)];
}

function details(job, now, currency) {
  const nodes = new Set(job.seats.map((seat) => seat.node)).size;
  const speeds = Object.entries(job.learned_speeds ?? {}).map(([type, ratio]) => `${type.toUpperCase()} ${number(ratio)}×`);
  return terms(
    !waits(job) && job.reason && [job.end_time === null ? "Note" : "How it ended", job.reason],
    ["User", job.user || "unknown"],
    job.team && ["Team", link(href(["teams"], { search: job.team }), job.team)],
    ["GPUs", number(job.gpus)],
    ["Priority", number(job.priority)],
    ["Submitted", clock(job.submit_time, now)],
    [job.start_time === null ? "Waited" : "Waited to start", span((job.start_time ?? job.end_time ?? now) - job.submit_time)],
    job.start_time !== null && ["First started", clock(job.start_time, now)],
    job.end_time !== null && ["Ended", clock(job.end_time, now)],
    job.cluster && ["Where", place(job, nodes, NODES_NAMED)],
    job.cluster && ["Name in its cluster", job.local_name],
    !job.managed && ["Scheduler", "another"],
    ["Checkpoints", job.periodic ? "at intervals" : job.checkpointable ? "when it is stopped" : "none"],
    job.saved_at !== null && ["Last saved", clock(job.saved_at, now)],
    job.restarts > 0 && ["Restarts", number(job.restarts)],
    job.lost_seconds > 0 && ["Work lost", span(job.lost_seconds)],
    job.profile && ["Profile", job.profile],
    job.share && ["Share of its GPU", job.mig_profile || `${Math.round(100 * job.share)}%`],
    speeds.length > 0 && ["Measured speeds", speeds.join(", ")],
    job.cost > 0 && ["Cloud cost", money(job.cost, currency)],
  );
}

function attempts(all, now) {
  const columns = [
    ["Started", "short", (attempt) => clock(attempt.start, now)],
    ["Lasted", "number", (attempt) => span((attempt.end ?? now) - attempt.start)],
    ["Where", "long", (attempt) => attempt.place],
    ["Outcome", "long", (attempt) => attempt.outcome || "still under way"],
  ];
  return table(columns, all, (attempt) => attempt.start, "They are too old to be kept.");
}

function events(story, now) {
  const columns = [
    ["Time", "short bare", (event) => clock(event.time, now)],
    ["What happened", "long", (event) => event.text],
  ];
  return table(columns, story, (event) => event.time, "None is recorded.");
}
