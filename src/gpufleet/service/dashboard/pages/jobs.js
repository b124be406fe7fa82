// Lists of jobs: the queue, those that run, those that have ended, and the reader's own.

import { href } from "../address.js";
import { element } from "../dom.js";
import { SEATS, jobTable } from "../parts/job-table.js";
import { ROWS, card, heading, link, note, pager, tabs, toolbar } from "../parts/layout.js";
import { ABOUT_RANGES, counted, number } from "../wording.js";

const FILTERS = ["user", "team", "cluster", "node"];
const SEARCH = "Find a job, user, team or node";
const OUTCOMES = { "": "All", succeeded: "Succeeded", failed: "Failed", cancelled: "Cancelled" };
const OWN_ROWS = 10;

const filtersOf = (query) => Object.fromEntries([...FILTERS, "search"].filter((name) => query[name]).map((name) => [name, query[name]]));
const isFiltered = (query) => Object.keys(filtersOf(query)).length > 0;

function list(title, state, whenEmpty, remark) {
  return ({ query, offset }, me) =>
    async (ask) => {
      const outcome = (state === "ended" && query.outcome) || "";
      const page = await ask("jobs", { ...filtersOf(query), everyone: true, state: outcome || state, offset, limit: ROWS, seats: SEATS });
      const content = [
        heading(title, element("small", {}, ` ${counted(page.total, "job")}`)),
        toolbar(query, SEARCH, FILTERS, state === "ended" && tabs("How they ended", "outcome", OUTCOMES, outcome)),
        element("section", { class: "card" }, jobTable(state, page, me, isFiltered(query) || outcome || offset ? "No job matches." : whenEmpty)),
        pager(offset, page.total),
        page.total > 0 && note(remark),
      ];
      return { title, content };
    };
}

export const queue = list("Queue", "waiting", "No job is waiting.", ABOUT_RANGES);
export const running = list("Running", "running", "No job is running.", "The largest come first.");
export const ended = list("Ended", "ended", "No job has ended yet.", "The last to end come first. Older jobs are archived, and gpufleet export has them.");

export function mine({ query }, me) {
  const section = async (ask, [title, state, path]) => {
    const page = await ask("jobs", { search: query.search, state, limit: OWN_ROWS, seats: SEATS });
    const all = link(href([path], { user: me.user, search: query.search }), `See all ${number(page.total)} ${state} jobs`);
    return card(title, jobTable(state, page, me, query.search ? "No job matches." : "None."), page.total > OWN_ROWS && element("p", {}, all));
  };
  const sections = [["Waiting", "waiting", "queue"], ["Running", "running", "running"], ["Ended", "ended", "ended"]];
  return async (ask) => {
    const cards = await Promise.all(sections.map((each) => section(ask, each)));
    return { title: "My jobs", content: [heading("My jobs"), toolbar(query, "Find one of your jobs", []), cards] };
  };
}
