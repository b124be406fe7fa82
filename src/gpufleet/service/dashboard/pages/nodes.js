// The nodes, and one node with its jobs. An administrator can drain and resume them.

import { href } from "../address.js";
import { element } from "../dom.js";
import { drainButton, mayDrain } from "../parts/actions.js";
import { dealColours, gpuCells, heldOn, legend } from "../parts/gpus.js";
import { SEATS, jobTable } from "../parts/job-table.js";
import { ROWS, badge, card, heading, link, named, pager, table, tabs, terms, toolbar, warnings } from "../parts/layout.js";
import { counted, facts, number } from "../wording.js";

const STATES = { "": "All", idle: "Idle", mixed: "Mixed", allocated: "Allocated", closed: "Closed" };

const held = (node) => `${number(heldOn(node))} of ${number(node.used.length)}`;

function stateOf(node) {
  if (node.closed) return badge(node.closed === "drained" ? "drained" : "closed", "held");
  return badge(!heldOn(node) ? "idle" : heldOn(node) === node.used.length ? "allocated" : "mixed");
}

export function nodes({ query, offset }, me) {
  return async (ask) => {
    const page = await ask("nodes", { cluster: query.cluster, state: query.state, search: query.search, offset, limit: ROWS });
    dealColours(page.owners);
    const columns = [
      ["Node", "name first", (node) => named(link(href(["nodes", node.cluster, node.name]), node.name), facts(node.cluster, node.leaf))],
      ["State", "name", (node) => named(stateOf(node), node.closed !== "drained" && node.closed)],
      ["Type", "short", (node) => node.gpu_type],
      ["Held", "number", held],
      ["GPUs", "bare", (node) => gpuCells(node, page.holders)],
      mayDrain(me) && ["Action", "number action", drainButton],
    ];
    const content = [
      heading("Nodes", element("small", {}, ` ${counted(page.total, "node")}`)),
      toolbar(query, "Find a node, cluster, leaf or GPU type", ["cluster"], tabs("Their state", "state", STATES, query.state ?? "")),
      element("section", { class: "card" }, legend(page.owners), table(columns, page.nodes, (node) => `${node.cluster} ${node.name}`, "No node matches.")),
      pager(offset, page.total),
    ];
    return { title: "Nodes", content };
  };
}

export function node({ path: [, cluster, name], offset }, me) {
  return async (ask) => {
    const [page, jobs] = await Promise.all([
      ask("nodes", { cluster, name, limit: 1 }),
      ask("jobs", { everyone: true, state: "running", cluster, node: name, offset, limit: ROWS, seats: SEATS }),
    ]);
    const node = page.nodes.find((each) => each.cluster === cluster && each.name === name);
    if (!node) throw Object.assign(new Error(`${cluster} has no node '${name}'.`), { status: 404 });
    dealColours(page.owners);
    const about = terms(
      ["Cluster", link(href(["nodes"], { cluster }), cluster)],
      node.leaf && ["Leaf", node.leaf],
      node.gpu_type && ["Type", node.gpu_type],
      ["GPUs held", held(node)],
    );
    const content = [
      element("header", {}, heading(name), stateOf(node), mayDrain(me) && drainButton(node)),
      warnings([node.closed && `It takes no new jobs: ${node.closed}.`]),
      card("GPUs", about, gpuCells(node, page.holders), legend(page.owners)),
      card("Jobs", jobTable("running", jobs, me, "No job runs on it."), element("p", {}, link(href(["ended"], { cluster, node: name }), "See the jobs that ended on it"))),
      pager(offset, jobs.total),
    ];
    return { title: name, content };
  };
}
