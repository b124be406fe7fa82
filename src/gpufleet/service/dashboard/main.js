// Shows the page that the address names, and asks the service for it again every few seconds.
//
// A page is a function of the address and the reader. It returns a function that asks the service, and gives a `title`,
// the `content`, and perhaps something to do once that is `shown`.

import { currentAddress } from "./address.js";
import { ask } from "./api.js";
import { byId, element, keepingRowsInPlace, say, update } from "./dom.js";
import { job } from "./pages/job.js";
import { ended, mine, queue, running } from "./pages/jobs.js";
import { node, nodes } from "./pages/nodes.js";
import { overview } from "./pages/overview.js";
import { teams } from "./pages/teams.js";
import { heading, note } from "./parts/layout.js";
import { showSignIn } from "./sign-in.js";
import { clock } from "./wording.js";

// By the first part of the path, and the number of parts after it.
const PAGES = new Map(
  Object.entries({ "/0": overview, "mine/0": mine, "queue/0": queue, "running/0": running, "ended/0": ended, "teams/0": teams, "nodes/0": nodes, "nodes/2": node, "jobs/1": job }),
);
const PAUSE = 3000;
const LATE_AFTER = 4000;
const FINAL_REFUSALS = [400, 403, 404];

let me = null;
let load = null; // of the page at this address
let drawnPath = null;
let arriving = true; // at an address that has not been drawn yet
let answeredAt = null;
let round = new AbortController(); // ends the requests and timers of the last refresh
let scrollTimer = null;

async function refresh() {
  round.abort();
  const { signal } = (round = new AbortController());
  const after = (milliseconds, action) => {
    const timer = setTimeout(action, milliseconds);
    signal.addEventListener("abort", () => clearTimeout(timer));
    return timer;
  };
  if (!sessionStorage.getItem("token")) return forget("");
  const late = after(LATE_AFTER, () => showTrouble("The service is not answering."));
  try {
    me ??= await ask("me", {}, { signal });
    load ??= pageAt(currentAddress());
    const page = await load((path, query) => ask(path, query, { signal }), signal);
    if (signal.aborted) return;
    draw(page);
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) return forget(error.message);
    if (me && FINAL_REFUSALS.includes(error.status)) return draw(refusal(error.status, error.message));
    if (me === null && error.status === 403) return forget(error.message);
    showTrouble(error.status ? error.message : "The service is not answering.");
  } finally {
    clearTimeout(late);
  }
  after(PAUSE, () => document.hidden || refresh());
}

function pageAt(address) {
  const page = PAGES.get(`${address.path[0]}/${address.path.length - 1}`);
  return page ? page(address, me) : () => refusal(404, "There is no page at this address.");
}

function refusal(status, message) {
  const title = { 403: "Not allowed", 404: "Not found" }[status] ?? "This cannot be shown";
  return { title, content: [heading(title), element("p", {}, message), note(element("a", { href: "#/" }, "Go to the overview"))] };
}

function draw({ title, content, shown }) {
  const { path } = currentAddress();
  const isFirst = drawnPath === null;
  const isNew = drawnPath !== path.join("/");
  const focused = document.activeElement;
  if (isNew) byId("page").replaceChildren();
  keepingRowsInPlace(() => update(byId("page"), element("div", {}, content)));
  [drawnPath, answeredAt, document.title] = [path.join("/"), Date.now() / 1000, `${title} · gpufleet`];
  [byId("bar").hidden, byId("sign-in").hidden] = [false, true];
  say("user", me.user);
  showTrouble("");
  shown?.();
  if (arriving) arrive(path, isNew && !isFirst);
  if (!focused.isConnected) focusContent({ preventScroll: true });
}

function arrive(path, isAnotherPage) {
  arriving = false;
  for (const link of document.querySelectorAll("#bar nav a")) link.ariaCurrent = link.hash === `#/${path[0]}` ? "page" : null;
  for (const input of byId("page").querySelectorAll("input")) input.value = input.defaultValue;
  scrollTo(0, history.state?.scroll ?? 0);
  if (isAnotherPage || document.activeElement.getBoundingClientRect().top > innerHeight) focusContent({ preventScroll: true });
}

const focusContent = (options) => byId("page").querySelector("h1")?.focus(options);

function showTrouble(text) {
  if (text && arriving) byId("page").replaceChildren(); // it is another address's
  const since = text && byId("page").firstChild ? ` This is how things stood at ${clock(answeredAt, Date.now() / 1000)}.` : "";
  say("problem", text + since);
  say("live", text ? "Not live" : "Live");
  document.body.classList.toggle("stale", Boolean(text));
}

/** Leave nothing of the reader on the page. */
function forget(why) {
  round.abort();
  sessionStorage.removeItem("token");
  me = load = drawnPath = null;
  [arriving, document.title, byId("bar").hidden] = [true, "gpufleet", true];
  byId("confirm").close();
  for (const id of ["page", "user", "done", "question"]) byId(id).replaceChildren();
  document.body.classList.remove("stale");
  showSignIn(why);
}

function saveScroll() {
  clearTimeout(scrollTimer);
  if (!arriving) history.replaceState({ scroll: scrollY }, "");
}

function reopen() {
  load = null;
  refresh();
}

byId("sign-out").addEventListener("click", () => {
  ask("sign-out", {}, { method: "POST" }).catch(() => {}); // a session also ends by itself
  history.replaceState(null, "", "#/");
  forget("");
});
byId("skip").addEventListener("click", () => focusContent());
addEventListener("hashchange", () => {
  arriving = true;
  byId("confirm").close();
  reopen();
});
// The browser would restore the position before the page's content has come.
history.scrollRestoration = "manual";
addEventListener("scroll", () => {
  clearTimeout(scrollTimer);
  scrollTimer = setTimeout(saveScroll, 300);
});
addEventListener("click", saveScroll, true);
addEventListener("gpufleet:changed", refresh);
addEventListener("gpufleet:searched", reopen);
document.addEventListener("visibilitychange", () => me && !document.hidden && refresh());
refresh();
