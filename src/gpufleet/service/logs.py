"""The service's own log, on standard error: JSON lines, or the same fields as text for a terminal."""

import json
import logging

from structlog import dev, processors, stdlib
from structlog.typing import EventDict, Processor


def configure(as_json: bool, verbose: bool) -> None:
    steps: list[Processor] = [
        stdlib.ExtraAdder(),
        stdlib.add_log_level,
        processors.format_exc_info,
        stdlib.ProcessorFormatter.remove_processors_meta,
    ]
    if as_json:
        steps += [processors.TimeStamper("iso", key="time"), processors.EventRenamer("message")]
        steps += [processors.JSONRenderer()]
    else:
        text = dev.ConsoleRenderer(colors=False, repr_native_str=True, exception_formatter=dev.plain_traceback)
        steps += [processors.TimeStamper("%H:%M:%S", utc=False), _escape, text]
    handler = logging.StreamHandler()
    handler.setFormatter(stdlib.ProcessorFormatter(processors=steps, foreign_pre_chain=[stdlib.add_logger_name]))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("gpufleet").setLevel(logging.DEBUG if verbose else logging.INFO)
    logging.captureWarnings(True)


def _escape(logger: object, method: str, entry: EventDict) -> EventDict:
    """Users' text must neither start a new line nor steer a terminal."""
    return {**entry, **{key: json.dumps(entry[key])[1:-1] for key in ("event", "exception") if key in entry}}
