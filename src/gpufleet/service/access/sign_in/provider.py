"""The calls to an OpenID Connect provider: the authorization code flow, with PKCE.

Nothing is cached. People sign in rarely, and so a new key, endpoint or client secret is in use at once.
The calls are async, so a provider that hangs holds none of the threads that answer the API.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast
from urllib.parse import quote, urlsplit

import httpx
from joserfc import jws, jwt
from joserfc.errors import JoseError
from joserfc.jwk import KeySet, KeySetSerialization

from gpufleet.formats.hosts import is_loopback
from gpufleet.service.access.sign_in.settings import DISCOVERY_PATH, SignInSettings
from gpufleet.service.address import is_private_url
from gpufleet.service.client.connection import trusting
from gpufleet.service.client.login import challenge_of
from gpufleet.service.errors import ServiceError

Claims = dict[str, Any]

_SECONDS_FOR_A_CALL = 10
_CLOCK_SKEW = 120
_ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)]  # public keys only
_ENDPOINTS = ("authorization_endpoint", "token_endpoint", "jwks_uri")


@dataclass(frozen=True)
class Attempt:
    """The secrets that tie the provider's answer to the browser that asked for it."""

    state: str
    nonce: str
    verifier: str = field(repr=False)


class ProviderError(ServiceError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"The sign-in provider {problem}. Tokens and open sessions still work.", 502)


class Provider:
    def __init__(self, settings: SignInSettings) -> None:
        self._settings, self._trust = settings, trusting(settings.ca_file)

    async def discover(self) -> Claims:
        issuer = self._settings.issuer
        metadata = await self._call("GET", issuer.rstrip("/") + DISCOVERY_PATH)
        if metadata.get("issuer") != issuer:
            raise ProviderError(f"calls itself {metadata.get('issuer')!r:.200}, so `issuer` must be exactly that")
        for name in (*_ENDPOINTS, *metadata.keys() & {"userinfo_endpoint"}):
            address = str(metadata.get(name)).partition("?")[0]
            if not is_private_url(address) or (issuer.startswith("https:") and not address.startswith("https:")):
                raise ProviderError(f"gives no https address as its {name}")
        return metadata

    async def authorization_url(self, attempt: Attempt) -> str:
        query = {
            "response_type": "code",
            "client_id": self._settings.client_id,
            "redirect_uri": self._settings.redirect_uri,
            "scope": " ".join(dict.fromkeys(["openid", *self._settings.scopes])),
            "state": attempt.state,
            "nonce": attempt.nonce,
            "code_challenge": challenge_of(attempt.verifier),
            "code_challenge_method": "S256",
        }
        return str(httpx.URL((await self.discover())["authorization_endpoint"]).copy_merge_params(query))

    async def claims_for(self, code: str, attempt: Attempt) -> Claims:
        """What the provider says of the person to whom it gave this code."""
        settings, metadata = self._settings, await self.discover()
        tokens = await self._redeem(code, attempt, metadata)
        keys = await self._call("GET", metadata["jwks_uri"])
        claims = verified_claims(str(tokens.get("id_token")), keys, settings, attempt.nonce)
        # Many providers keep the ID token small, and give the rest when asked.
        if not {settings.user_claim, settings.groups_claim} <= claims.keys() and "userinfo_endpoint" in metadata:
            bearer = {"Authorization": f"Bearer {tokens.get('access_token')}"}
            more = await self._call("GET", metadata["userinfo_endpoint"], headers=bearer)
            if more.get("sub") != claims["sub"]:
                raise ProviderError("described another person than the one who signed in")
            verified = (claims if "email" in claims else more).get("email_verified")  # of the address that is used
            claims = more | claims | {"email_verified": verified}
        return claims

    async def _redeem(self, code: str, attempt: Attempt, metadata: Claims) -> Claims:
        client, secret, auth = self._settings.client_id, self._settings.client_secret(), None
        form = {
            "grant_type": "authorization_code",
            "code": code,
            "redirect_uri": self._settings.redirect_uri,
            "code_verifier": attempt.verifier,
        }
        methods = metadata.get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
        if not secret:
            form["client_id"] = client
        elif "client_secret_basic" in methods:
            auth = quote(client, safe=""), quote(secret, safe="")  # as RFC 6749, 2.3.1 asks
        else:
            form |= {"client_id": client, "client_secret": secret}
        return await self._call("POST", metadata["token_endpoint"], data=form, auth=auth)

    async def _call(self, method: str, url: str, **request: Any) -> Claims:
        by_proxy = not is_loopback(urlsplit(url).hostname or "")
        try:
            async with (
                asyncio.timeout(_SECONDS_FOR_A_CALL),
                httpx.AsyncClient(verify=self._trust, trust_env=by_proxy, timeout=None) as client,
            ):
                response = await client.request(method, url, **request)
            answer = response.json()
        except TimeoutError:
            raise ProviderError(f"did not answer at {url} within {_SECONDS_FOR_A_CALL} s") from None
        except httpx.LocalProtocolError:  # its text would show the header, which has a secret
            raise ProviderError("gave an access token that cannot be sent") from None
        except httpx.HTTPError as error:
            raise ProviderError(f"cannot be reached at {url} ({error})") from None
        except ValueError:
            answer = None
        if not isinstance(answer, dict):
            raise ProviderError(f"gave no JSON object at {url}")
        if not response.is_success:
            raise ProviderError(f"refused the service at {url} ({error_in(answer) or response.status_code})")
        return answer


def error_in(answer: Mapping[str, object]) -> str:
    """An OAuth error's code and description. Often only the description says which setting is wrong."""
    return ": ".join(f"{answer[key]!s:.200}" for key in ("error", "error_description") if answer.get(key))


def verified_claims(id_token: str, keys: Claims, settings: SignInSettings, nonce: str) -> Claims:
    """The checks of OpenID Connect Core, 3.1.3.7."""
    expected = jwt.JWTClaimsRegistry(
        leeway=_CLOCK_SKEW,
        iss={"essential": True, "value": settings.issuer},
        aud={"essential": True, "value": settings.client_id},
        azp={"value": settings.client_id},
        nonce={"essential": True, "value": nonce},
        sub={"essential": True},
        exp={"essential": True},
        iat={"essential": True},
    )
    registry = jws.JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)  # providers add headers of their own
    try:
        claims = jwt.decode(id_token, KeySet.import_key_set(cast(KeySetSerialization, keys)), registry=registry).claims
        expected.validate(claims)
    except (JoseError, ValueError, KeyError, TypeError) as error:
        about_time = getattr(error, "claim", "") in ("exp", "iat", "nbf")
        advice = f". Check that its clock and the service's are within {_CLOCK_SKEW} s" if about_time else ""
        raise ProviderError(f"gave an ID token that is not valid ({error!s:.200}){advice}") from None
    return claims
