// A certified OpenID Connect provider on loopback. Its sign-in page takes an account's name and no password.
// Arguments: the folder in which oidc-provider is installed, and a JSON file of settings.

import { generateKeyPairSync, randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { createServer } from "node:https";
import { createRequire } from "node:module";

const [installed, file] = process.argv.slice(2);
const { default: Provider } = await import(createRequire(`${installed}/`).resolve("oidc-provider"));
const { port, pem, client, accounts, claimsInIdToken } = JSON.parse(readFileSync(file));

// Each start has a new key.
const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });
const provider = new Provider(`https://127.0.0.1:${port}`, {
  clients: [client],
  jwks: { keys: [{ ...key, kid: randomUUID() }] },
  cookies: { keys: [randomUUID()] },
  pkce: { required: () => true },
  claims: { email: ["email", "email_verified"], profile: ["preferred_username"], groups: ["groups"] },
  conformIdTokenClaims: !claimsInIdToken,
  features: { devInteractions: { enabled: false } },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...accounts[sub] }) }),
  renderError: (context, error) => (context.body = error),
});

async function signIn(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  const accountId = new URL(request.url, provider.issuer).searchParams.get("account");
  if (accountId === null) {
    response.setHeader("Content-Type", "text/html");
    return response.end('<link rel="icon" href="data:,"><form><input name="account" id="account"></form>');
  }
  const unknown = { error: "access_denied", error_description: "no such account" };
  if (!(accountId in accounts)) return provider.interactionFinished(request, response, unknown);
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  await provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
}

const answer = provider.callback();
createServer({ key: readFileSync(pem), cert: readFileSync(pem) }, (request, response) =>
  request.url.startsWith("/interaction/") ? signIn(request, response) : answer(request, response),
).listen(port, "127.0.0.1", () => console.log("listening"));
