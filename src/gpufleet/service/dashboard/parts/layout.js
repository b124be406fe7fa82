// What every page is made of.

import { changed } from "../address.js";
import { element } from "../dom.js";
import { number } from "../wording.js";

export const ROWS = 50;
const TYPING_PAUSE = 250;
let typingTimer = null;

export const heading = (...text) => element("h1", { tabindex: -1 }, text);
export const note = (...text) => element("p", { class: "note" }, text);
export const link = (href, ...text) => element("a", { href }, text);
export const badge = (text, kind = text) => element("span", { class: `badge ${kind}` }, text);
export const card = (title, ...content) => element("section", { class: "card", "data-key": title }, element("h2", {}, title), content);
export const warnings = (texts) => element("div", { "data-key": "warnings" }, texts.filter(Boolean).map((text) => element("p", { class: "warning" }, text)));

/** A name, with perhaps a smaller one under it. */
export const named = (name, under) => [element("span", {}, name), under && element("small", {}, under)];

/** Pairs of a term and its value. Those that are false are left out. */
export function terms(...pairs) {
  const item = ([term, value]) => element("div", { "data-key": term }, element("dt", {}, term), element("dd", {}, value));
  return element("dl", {}, pairs.filter(Boolean).map(item));
}

/** A bar of `value` on a scale that ends at `most`, with a tick at `mark`. */
export function meter(value, most, colour, mark = 0) {
  const percent = (amount) => `${most ? Math.min(100, (100 * amount) / most) : 0}%`;
  const tick = mark > 0 && element("b", { style: { left: percent(mark) } });
  return element("div", { class: "meter" }, element("i", { style: { width: percent(value), background: colour } }), tick);
}

export const spendingMeter = (spent, most) => meter(spent, most, spent > 0.9 * most ? "var(--owner-5)" : "var(--accent)");

/** Each column is a title, a class and a function of the row. On a phone a row wraps, and each cell shows its title. */
export function table(allColumns, rows, keyOf, whenEmpty) {
  if (!rows.length) return element("p", { class: "empty" }, whenEmpty);
  const columns = allColumns.filter(Boolean);
  const head = columns.map(([title, kind]) => element("th", { class: kind, scope: "col" }, title));
  const cells = (row) => columns.map(([title, kind, cell]) => element("td", { class: kind, "data-title": title }, cell(row)));
  const body = rows.map((row) => element("tr", { "data-key": keyOf(row) }, cells(row)));
  return element("table", {}, element("thead", {}, element("tr", {}, head)), element("tbody", {}, body));
}

export function pager(offset, total, size = ROWS) {
  if (!offset && total <= size) return null;
  const to = (text, from) => element("a", { class: "button", href: changed({ offset: from || null }), "data-key": text }, text);
  const shown = offset < total ? `${number(offset + 1)} to ${number(Math.min(total, offset + size))} of ${number(total)}` : `${number(total)} in all`;
  const previous = offset > 0 && to("Previous", Math.max(0, Math.min(offset, total) - size));
  return element("nav", { class: "pager", "aria-label": "Rows" }, element("span", {}, shown), previous, offset + size < total && to("Next", offset + size));
}

/** Links that set one parameter of the address. `choices` has each one's text, by value. */
export function tabs(label, parameter, choices, chosen) {
  const tab = ([value, text]) => element("a", { href: changed({ [parameter]: value }), "aria-current": value === chosen && "true" }, text);
  return element("nav", { class: "tabs", "aria-label": label }, Object.entries(choices).map(tab));
}

/** The search, the `filters` of the address that are in force, and any other controls. */
export function toolbar(query, label, filters, ...controls) {
  const search = element("input", { id: "search", type: "search", value: query.search, maxlength: 200, placeholder: label, "aria-label": label, oninput: typed });
  const chip = (name) => element("a", { class: "chip", href: changed({ [name]: null }), title: "Remove this filter" }, `${name}: ${query[name]} ×`);
  return element("div", { class: "toolbar", "data-key": "toolbar" }, search, controls, filters.filter((name) => query[name]).map(chip));
}

function typed({ target }) {
  history.replaceState(history.state, "", changed({ search: target.value }));
  clearTimeout(typingTimer);
  typingTimer = setTimeout(() => target.isConnected && dispatchEvent(new Event("gpufleet:searched")), TYPING_PAUSE);
}
