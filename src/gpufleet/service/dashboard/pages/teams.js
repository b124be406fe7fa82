// Each team against its quota, now and over time.

import { href } from "../address.js";
import { element } from "../dom.js";
import { chartKey, teamChart } from "../parts/chart.js";
import { card, heading, link, note, pager, spendingMeter, tabs, terms, toolbar } from "../parts/layout.js";
import { counted, money, number, rounded, span } from "../wording.js";

const TEAMS = 12;
const SPANS = { hour: "Hour", day: "Day", week: "Week", month: "Month" };

export function teams({ query, offset }) {
  const chosen = query.span ?? "day";
  return async (ask) => {
    const page = await ask("teams", { span: chosen, search: query.search, offset, limit: TEAMS });
    const whenEmpty = query.search || offset ? "No team matches." : "The fleet file lists no team, and no job has named one.";
    const content = [
      heading("Teams", element("small", {}, ` ${counted(page.total, "team")}`)),
      toolbar(query, "Find a team", [], tabs("Span of time", "span", SPANS, chosen)),
      page.teams.length
        ? [chartKey(), element("div", { class: "grid" }, page.teams.map((history) => teamCard(history, page)))]
        : element("p", { class: "card empty" }, whenEmpty),
      pager(offset, page.total, TEAMS),
      page.total > 0 && note("In GPUs, as they count against quotas. A team's figures include those of the teams under it, and what it holds past its quota is borrowed."),
    ];
    return { title: "Teams", content };
  };
}

function teamCard(history, page) {
  const { team } = history;
  const jobs = (path, gpus) => link(href([path], { team: team.name }), counted(gpus, "GPU"));
  const now = terms(
    ["Held", jobs("running", team.gpus)],
    ["Waiting", jobs("queue", team.waiting_gpus)],
    ["Quota", team.quota ? number(team.quota) : "none"],
    team.limit !== null && ["Limit", number(team.limit)],
  );
  return card(team.name, now, teamChart(history, page), team.budgets.map((each) => budget(each, page)));
}

function budget({ unit, amount, used, committed, period_ends: ends, held }, { currency, time }) {
  const inWords = (value) => (unit === "money" ? money(value, currency) : `${rounded(value)} GPU-hours`);
  const promised = committed > 0 ? `, and ${inWords(committed)} committed to running jobs` : "";
  return [
    element("h3", {}, `Budget of ${inWords(amount)}`),
    spendingMeter(used + committed, amount),
    note(`${inWords(used)} used${promised}. The period ends in ${span(ends - time)}.`),
    held && element("p", { class: "warning" }, "No job starts under it, since a restore may have lost some of its use."),
  ];
}
