import json
import logging
import re
import subprocess
import sys
from datetime import datetime

import pytest

from outrider.cluster.metrics.log_format import configure_logging, with_fields
from tests.support.servers import free_port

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


# In a process of its own, since pytest handles warnings itself.
NOISY_COMMAND = """
import logging, sys, warnings
from outrider.cli.main import main
main()
from huggingface_hub.utils import tqdm
logging.getLogger("huggingface_hub.file_download").warning("from the hub")
warnings.warn("from Python")
list(tqdm(range(3)))
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", [["serve"], ["generate", "Hi"]])
def test_what_libraries_say_in_a_commands_process_is_json_too(target, command):
    words = [*command, "--model", target, "--log-format=json", "--hf-overrides.bos_token_id=999"]
    words += [f"--port={free_port()}", "--context-length=1m"]  # which ends it before Ray starts
    done = subprocess.run(
        [sys.executable, "-c", NOISY_COMMAND, *words], capture_output=True, text=True
    )
    lines = [line for line in done.stderr.splitlines() if not line.startswith("outrider: error")]
    messages = [json.loads(line)["message"] for line in lines]
    for text in ("bos_token_id", "from the hub", "from Python"):
        assert sum(text in message for message in messages) == 1
