import json
import logging
import re
from datetime import datetime

import pytest

from outrider.cluster.metrics.log_format import configure_logging, with_fields

logger = logging.getLogger("outrider.anywhere")


@pytest.fixture(autouse=True)
def _restore_logging(monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    level = logging.getLogger("outrider").level
    yield
    logging.getLogger("outrider").setLevel(level)


def test_text_has_the_time_the_level_and_the_process_once(capfd):
    configure_logging("cli", "debug")
    configure_logging("rank 1")
    logger.debug("hidden")
    logging.getLogger("another.library").info("hidden")
    logger.info("%d%% done", 5, extra=with_fields(request_id="a", absent=None))
    time = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}[+-]\d\d:\d\d"
    assert re.fullmatch(rf"{time} INFO \[rank 1\] 5% done request_id=a\n", capfd.readouterr().err)


def test_json_is_one_line_even_with_a_traceback(capfd):
    configure_logging("api", "info", "json")
    logger.error("two\nlines", exc_info=KeyError("odd"), extra=with_fields(status=500))
    (line,) = capfd.readouterr().err.splitlines()
    entry = json.loads(line)
    assert datetime.fromisoformat(entry.pop("time")).tzinfo
    assert entry == {
        "level": "ERROR",
        "process": "api",
        "message": "two\nlines",
        "status": 500,
        "exception": "KeyError: 'odd'",
    }
