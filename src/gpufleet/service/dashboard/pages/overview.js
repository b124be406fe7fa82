// The fleet at a glance: what is wrong, who holds the GPUs, what is spent, and what has just happened.

import { href } from "../address.js";
import { element } from "../dom.js";
import { colourOf, dealColours, legend, nodeCards, nodeStrips } from "../parts/gpus.js";
import { jobLink } from "../parts/job-table.js";
import { card, heading, link, meter, named, note, spendingMeter, table, warnings } from "../parts/layout.js";
import { clock, counted, facts, money, number, span, sum } from "../wording.js";

const MOST_NAMED_NODES = 60;
const FIRST_EVENTS = 8;

export function overview(_, me) {
  return async (ask) => {
    const fleet = await ask("overview");
    const total = (field) => sum(fleet.clusters, (cluster) => cluster[field]);
    const map = await (total("nodes") > MOST_NAMED_NODES ? ask("map") : ask("nodes", { limit: MOST_NAMED_NODES }));
    dealColours(map.owners);
    const queued = fleet.waiting_jobs ? `${counted(fleet.waiting_jobs, "job")} waiting for ${number(fleet.waiting_gpus)}` : "nothing waiting";
    const content = [
      heading(`${number(total("held_gpus"))} of ${counted(total("gpus"), "GPU")} held, and ${queued}`),
      warnings(faults(fleet)),
      tiles(fleet, total),
      card("Nodes and GPUs", legend(map.owners), fleet.clusters.map((cluster) => clusterMap(cluster, map, total("nodes")))),
      fleet.shadow && card("What would have been different", differences(fleet, me)),
      element("div", { class: "grid", "data-key": "shares" }, fleet.teams.length > 0 && card("Teams against quota", teams(fleet)), fleet.clouds.length > 0 && card("Clouds", spending(fleet))),
      card("Recent events", events(fleet, me, fleet.happenings, [["What happened", "long", (event) => event.text]], "Nothing has happened yet.")),
      note(`The policy is ${fleet.policy}.`),
    ];
    return { title: "Overview", content };
  };
}

function faults(fleet) {
  const silent = [...fleet.clusters, ...fleet.clouds].filter((each) => each.trouble);
  return [
    fleet.reload_error && `The fleet file is not in force, and the old settings stay: ${fleet.reload_error}`,
    fleet.shadow && "Shadow mode: gpufleet decides beside the present scheduler, and changes nothing.",
    fleet.cap?.held && "Nothing is rented, since a restore may have lost some spending. See gpufleet release --help.",
    ...silent.map((each) => `${each.name} does not answer, and gets nothing new: ${each.trouble}`),
    ...fleet.webhooks.filter((each) => each.error).map((each) => `The webhook ${each.name} fails: ${each.error}`),
    ...fleet.clusters.flatMap((each) => each.fabric_faults.map((fault) => `${each.name}: ${fault}`)),
  ];
}

function tiles({ phases, waiting_jobs: waiting }, total) {
  const tile = (to, figure, label) => element("a", { class: "card tile", href: to }, element("b", {}, figure), element("span", { class: "note" }, label));
  return element(
    "div",
    { class: "tiles", "data-key": "tiles" },
    tile("#/nodes", `${Math.floor((100 * total("held_gpus")) / (total("gpus") || 1))}%`, "of the GPUs held"),
    tile("#/running", number(phases.starting + phases.running + phases.stopping), "running"),
    tile("#/queue", number(waiting), "waiting"),
    tile("#/nodes?state=closed", number(total("closed_nodes")), `of ${counted(total("nodes"), "node")} closed`),
  );
}

function clusterMap(cluster, map, fleetNodes) {
  const { name } = cluster;
  const held = `${number(cluster.held_gpus)} of ${counted(cluster.gpus, "GPU")} held`;
  const about = facts(cluster.kind, counted(cluster.nodes, "node"), cluster.gpu_types.slice(0, 4).join(", "), held, cluster.trouble && "not answering");
  const drawn = map.nodes
    ? nodeCards(map.nodes.filter((node) => node.cluster === name), map.holders)
    : nodeStrips(name, map.clusters[name] ?? [], map.owners, fleetNodes > 2500 ? 2 : fleetNodes > 500 ? 4 : 7);
  const title = element("h3", {}, link(href(["nodes"], { cluster: name }), name), element("span", { class: "note" }, ` ${about}`));
  return element("div", { class: cluster.trouble && "silent", "data-key": name }, title, drawn);
}

function teams({ teams: largest, team_count: count }) {
  const most = Math.max(...largest.map((team) => Math.max(team.gpus, team.quota)));
  const columns = [
    ["Team", "name first", (team) => link(href(["teams"], { search: team.name }), team.name)],
    ["Use", "bar", (team) => meter(team.gpus, most, colourOf(team.name), team.quota)],
    ["Held", "number", (team) => number(team.gpus)],
    ["Quota", "number", (team) => (team.quota ? number(team.quota) : "none")],
    ["Waiting", "number", (team) => number(team.waiting_gpus)],
  ];
  const all = link("#/teams", count > largest.length ? `See all ${number(count)} teams over time` : "See them over time");
  return [table(columns, largest, (team) => team.name), note("In GPUs. A tick marks the quota. ", all)];
}

function spending({ cap, clouds, currency, time }) {
  const columns = [
    ["Cloud", "name first", (cloud) => named(cloud.name, cloud.trouble && "not answering")],
    ["GPUs rented", "number", (cloud) => number(cloud.gpus)],
    ["Spent, ever", "number", (cloud) => money(cloud.spent, currency)],
  ];
  const against = cap
    ? [
        element("p", {}, `${money(cap.charged, currency)} of the cap of ${money(cap.amount, currency)} is spent or committed.`),
        spendingMeter(cap.charged, cap.amount),
        cap.period_ends && note(`The period ends in ${span(cap.period_ends - time)}.`),
      ]
    : element("p", {}, `${money(sum(clouds, (cloud) => cloud.spent), currency)} is spent, and there is no cap.`);
  return [against, table(columns, clouds, (cloud) => cloud.name)];
}

function differences(fleet, me) {
  const { decisions, same, differences: listed } = fleet.shadow;
  const columns = [["gpufleet", "long", (each) => each.ours], ["The present scheduler", "long", (each) => each.theirs]];
  return [
    decisions > 0 && element("p", {}, `Different: ${number(decisions - same)} of the last ${counted(decisions, "decision")}. A decision is the same if both start the job on the same nodes. Start times are not compared.`),
    events(fleet, me, listed, columns, "Nothing so far."),
  ];
}

/** The newest, and the rest for those who open them. */
function events({ time }, me, all, ownColumns, whenEmpty) {
  const columns = [
    ["Time", "short bare", (event) => clock(event.time, time)],
    ["Job", "name bare", (event) => event.job && (me.admin ? jobLink(event.job) : event.job)],
    ...ownColumns,
  ];
  const listed = (some) => table(columns, some, (event) => `${event.time} ${event.job} ${event.kind}`, whenEmpty);
  const older = all.slice(FIRST_EVENTS);
  return [listed(all.slice(0, FIRST_EVENTS)), older.length > 0 && element("details", {}, element("summary", {}, `${number(older.length)} older`), listed(older))];
}
