"""The one log format of all processes: text, or a JSON object a line."""

import json
import logging
import re
import sys
from datetime import datetime
from typing import Any

_HANDLER_NAME = "outrider"
_ENTRY_START = re.compile(r'\d{4}-\d\d-\d\dT\S+ [A-Z]+ \[|\{"time": ')


def configure_logging(process: str, level: str = "info", log_format: str = "text") -> None:
    """Sends this process's log to standard error. Other libraries log only from `warning` up."""
    handler = logging.StreamHandler(sys.__stderr__)  # Serve replaces `sys.stderr`
    handler.setFormatter((JsonFormatter if log_format == "json" else TextFormatter)(process))
    root = logging.getLogger()
    root.handlers = [*(other for other in root.handlers if other.name != _HANDLER_NAME), handler]
    handler.name = _HANDLER_NAME
    logging.getLogger("outrider").setLevel(level.upper())


def take_over_library_logs(log_format: str) -> None:
    """For a command's own process, whose output no one else wraps. It imports transformers."""
    import huggingface_hub.utils
    import transformers

    ours = [handler for handler in logging.getLogger().handlers if handler.name == _HANDLER_NAME]
    for library in (transformers.logging.get_logger(), huggingface_hub.logging.get_logger()):
        library.handlers = [] if library.propagate else ours
    logging.captureWarnings(True)
    if log_format == "json":
        huggingface_hub.utils.disable_progress_bars()


def with_fields(**fields: Any) -> dict[str, Any]:
    """A log call's `extra`: keys of the JSON object, or `name=value` after the text."""
    return {"fields": {name: value for name, value in fields.items() if value is not None}}


def starts_an_entry(line: str) -> bool:
    """Whether it is the first line of what one of these formatters wrote."""
    return bool(_ENTRY_START.match(line))


class TextFormatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        return super().format(record).replace("\n", "\n\t")  # so only an entry starts a line

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value}" for name, value in _fields(record).items())
        return f"{_time(record)} {record.levelname} [{self._process}] {record.message}{fields}"


class JsonFormatter(TextFormatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _time(record),
            "level": record.levelname,
            "process": self._process,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return getattr(record, "fields", {})


def _time(record: logging.LogRecord) -> str:
    """With the offset from UTC, since nodes may differ in it."""
    return datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")
