"""The body of a webhook's message."""

import json
from datetime import UTC, datetime

from gpufleet.controller.views import JobView
from gpufleet.formats.backends.webhooks import EventName

_LONGEST_QUOTE = 200
# Slack reads <!channel> and <URL|words>, and others read @channel. A zero-width space parts the @ from its word.
_INERT = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "'", "@": "@\u200b"})


def body_of(event: EventName, job: JobView, time: float, reason: str, currency: str) -> str:
    """Receivers rely on these keys, so none is renamed or removed."""
    data = {
        "id": job.id,
        "name": job.name,
        "user": job.user,
        "team": job.team,
        "gpus": job.gpus,
        "cluster": job.cluster,
        "nodes": list(dict.fromkeys(task.node for task in job.seats)),
        "phase": {"started": "running", "stopped": "waiting", "ended": job.phase.value}[event],
        "reason": reason,
        "restarts": job.restarts,
        "submit_time": job.submit_time,
        "start_time": job.start_time,
        "end_time": job.end_time,
        "cost": job.cost,
        "currency": currency,
    }
    timestamp = datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return json.dumps({"type": f"job.{event}", "timestamp": timestamp, "text": _text(event, job, reason), "data": data})


def _text(event: EventName, job: JobView, reason: str) -> str:
    """One line for a chat."""
    subject = f"Job {_quoted(job.id)}" + (f" ({_quoted(job.name)})" if job.name else "")
    subject += f" of {_quoted(job.user)}" if job.user else ""
    if event == "started":
        gpus = f"{job.gpus:g} GPU{'s' * (job.gpus != 1)}"
        return f"{subject} started{' again' * bool(job.restarts)} in {_quoted(job.cluster)}, with {gpus}."
    outcome = "stopped" if event == "stopped" else job.phase.value
    verb = f"was {outcome}" if outcome in ("stopped", "cancelled") else outcome
    return f"{subject} {verb}" + (f": {_quoted(reason)}" if reason else ".")


def _quoted(text: str) -> str:
    """As inline code, in which users' text can neither mention anyone, nor hide a link, nor begin a line."""
    shortened = text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
    one_line = "".join(char if char.isprintable() else " " for char in shortened)
    return f"`{one_line.translate(_INERT)}`"
