// Signing in with a token, or through the site's provider if the service offers one.

import { ask } from "./api.js";
import { byId, say } from "./dom.js";

export async function showSignIn(why) {
  byId("sign-in").hidden = false;
  say("problem", why);
  byId("token").focus();
  const provider = await ask("sign-in").catch(() => null);
  if (!provider?.offered) return;
  byId("single-sign-on").href = `${provider.start}?next=${encodeURIComponent(location.href)}`;
  say("single-sign-on", `Sign in with ${provider.name}`);
  if (document.activeElement === byId("token") && !byId("token").value) byId("single-sign-on").focus();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const token = byId("token").value.trim();
  byId("token").value = "";
  if (!/^[\w-]+$/.test(token)) return say("problem", "That is not a token. It is one word that begins with gpufleet_.");
  sessionStorage.setItem("token", token);
  dispatchEvent(new Event("gpufleet:changed"));
});
