// A page's address is its fragment, such as #/queue?team=vision. So it works under any prefix that a proxy adds.

export function queryOf(query) {
  const given = Object.entries(query).filter(([, value]) => value || value === 0);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const href = (path, query = {}) => `#/${path.map(encodeURIComponent).join("/")}${queryOf(query)}`;

export function currentAddress() {
  const [, path, search] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const query = Object.fromEntries(new URLSearchParams(search));
  const offset = /^\d{1,9}$/.test(query.offset) ? Number(query.offset) : 0;
  const [page, ...rest] = path.replace(/\/$/, "").split("/").map(decoded);
  // A job's id may have slashes, which nobody who types it will encode.
  return { path: [page, ...(page === "jobs" && rest.length ? [rest.join("/")] : rest)], query, offset };
}

/** This page with some of its query changed, from its first row unless `changes` has an offset. */
export function changed(changes) {
  const { path, query } = currentAddress();
  return href(path, { ...query, offset: null, ...changes });
}

function decoded(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part; // a link that was cut short
  }
}
