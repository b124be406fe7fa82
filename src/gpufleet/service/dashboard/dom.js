// Users' text reaches the page only as text nodes and attributes. The service's content policy forbids any other way.

const SVG = new Set(["svg", "path"]);
const EVENTS = ["onclick", "oninput", "onpointermove", "onpointerleave"];

/** `data-key` names an element among its siblings. `data-keep` leaves its children to whoever fills them in. */
export function element(tag, attributes, ...children) {
  const made = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(made.style, value);
    else if (EVENTS.includes(name)) made[name] = value;
    else if (value || value === 0) made.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) made.append(child);
  return made;
}

/** Give `parent` the children of `wanted`, changing only what differs. So focus, scrolling and a selection stay. */
export function update(parent, wanted) {
  const present = new Map(identified(parent));
  const children = identified(wanted).map(([identity, child]) => {
    const kept = present.get(identity);
    present.delete(identity);
    return kept ? updated(kept, child) : child;
  });
  for (const gone of present.values()) gone.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next || mustStay(child, next)) next = child.nextSibling;
    else parent.insertBefore(child, next);
  }
}

/** Rows that come or go above the window must not move those in it. Not every browser sees to that itself. */
export function keepingRowsInPlace(change) {
  const top = (node) => node.getBoundingClientRect().top;
  const scrolledInto = [...document.querySelectorAll("tbody")].filter((body) => top(body) < 0);
  const rows = scrolledInto.flatMap((body) => [...body.rows]).map((row) => [row, row.getBoundingClientRect()]);
  change();
  const inView = rows.filter(([row, box]) => row.isConnected && box.bottom > 0 && box.top < innerHeight);
  const shifts = inView.map(([row, box]) => top(row) - box.top).sort((a, b) => a - b);
  // The median, since one row may have moved far along the queue.
  if (shifts.length) scrollBy(0, shifts[shifts.length >> 1]);
}

function identified(parent) {
  const counts = new Map();
  return [...parent.childNodes].map((child) => {
    const kind = `${child.nodeName} ${child.dataset?.key ?? ""}`;
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    return [`${counts.get(kind)} ${kind}`, child];
  });
}

/** Moving a node would cost it the focus or the selection, so the nodes before it are moved instead. */
function mustStay(child, next) {
  if (!child.isConnected || !next || !(next.compareDocumentPosition(child) & Node.DOCUMENT_POSITION_FOLLOWING)) return false;
  return child.contains(document.activeElement) || child.contains(getSelection().anchorNode);
}

function updated(node, wanted) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== wanted.data) replaceDifference(node, wanted.data);
    return node;
  }
  for (const name of node.getAttributeNames()) if (name !== "open" && !wanted.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) === value) continue;
    if (name === "style") node.style.cssText = value; // the content policy forbids setting the attribute
    else node.setAttribute(name, value);
  }
  for (const name of EVENTS) node[name] = wanted[name];
  if (!wanted.hasAttribute("data-keep")) update(node, wanted);
  return node;
}

function replaceDifference(node, text) {
  const old = node.data;
  const most = Math.min(old.length, text.length);
  let [head, tail] = [0, 0];
  while (head < most && old[head] === text[head]) head++;
  while (head + tail < most && old.at(-1 - tail) === text.at(-1 - tail)) tail++;
  node.replaceData(head, old.length - head - tail, text.slice(head, text.length - tail));
}

export const byId = (id) => document.getElementById(id);

/** An element that is hidden while it has nothing to say. */
export function say(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
  byId(id).hidden = !text;
}
