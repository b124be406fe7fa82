// Calls to the service. The token goes in a header, never in a cookie or a URL.

import { queryOf } from "./address.js";

const PATIENCE = 20000;

/** A refusal has a `status`. Any other error means that no answer came. */
export async function request(path, query = {}, { method = "GET", body, signal } = {}) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`v1/${path}${queryOf(query)}`, {
    method,
    body: body && JSON.stringify(body),
    headers: { ...(token && { Authorization: `Bearer ${token}` }), ...(body && { "Content-Type": "application/json" }) },
    signal: AbortSignal.any([AbortSignal.timeout(PATIENCE), signal].filter(Boolean)),
  });
  if (response.ok) return response;
  throw Object.assign(new Error((await response.json()).error), { status: response.status });
}

export const ask = async (...asked) => (await request(...asked)).json();
