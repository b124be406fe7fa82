"""The small pages on which a sign-in ends."""

from fastapi import Response
from fastapi.responses import HTMLResponse
from markupsafe import Markup

_PAGE = Markup("""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title} · gpufleet</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="page.css">
<main><h1>{title}</h1>{body}</main>
</html>
""")
_STYLE = """
:root { color-scheme: light dark; background: Canvas; color: CanvasText; font: 1rem/1.5 system-ui, sans-serif; }
main { max-width: 36rem; margin: 12vh auto; padding: 0 1rem; overflow-wrap: anywhere; }
#code { padding: 1rem; border: 1px solid GrayText; border-radius: 0.5rem; font-family: monospace; user-select: all; }
"""
# The secret travels in the page and not in an address, and `replace` leaves the page out of the history.
_SCRIPT = """
const { secret, next } = document.getElementById("session").dataset;
sessionStorage.setItem("token", secret);
location.replace(next);
"""


def session_page(secret: str, next_page: str) -> Response:
    body = '<p id="session" data-secret="{}" data-next="{}">Opening the dashboard.</p><script src="page.js"></script>'
    return _page("Signed in", Markup(body).format(secret, next_page))


def code_page(user: str, code: str) -> Response:
    body = (
        "<p>Paste this code into the terminal where you ran <code>gpufleet login</code>.</p>"
        '<p id="code">{}</p>'
        "<p>It lets that terminal act as {}. If someone else sent you here, close this page and give it to nobody.</p>"
    )
    return _page("Your sign-in code", Markup(body).format(code, user))


def refusal_page(why: str, status: int, home: str) -> Response:
    body = '<p id="problem">{}</p><p><a href="{}">Back to the dashboard</a></p>'
    return _page("You are not signed in", Markup(body).format(why, home), status)


def _page(title: str, body: Markup, status: int = 200) -> Response:
    return HTMLResponse(_PAGE.format(title=title, body=body).encode(errors="replace"), status)


async def _style() -> Response:
    return Response(_STYLE, media_type="text/css")


async def _script() -> Response:
    return Response(_SCRIPT, media_type="text/javascript")


FILES = {"/sign-in/page.css": _style, "/sign-in/page.js": _script}
