import logging

import pytest

from outrider.cluster.metrics.log_format import JsonFormatter, TextFormatter
from outrider.cluster.serve.forwarded_logs import print_batch


@pytest.mark.parametrize("formatter", [TextFormatter, JsonFormatter])
def test_our_lines_pass_as_they_are_and_others_become_entries(formatter, capsys, caplog):
    entry = formatter("api").format(logging.makeLogRecord({"levelname": "INFO", "msg": "a\nb"}))
    lines = [*entry.splitlines(), "Segmentation fault", "\tat 0", *entry.splitlines()]
    print_batch({"lines": lines, "pid": 7, "is_err": True}, False)
    assert capsys.readouterr().err == f"{entry}\n" * 2
    assert [(r.levelname, r.message) for r in caplog.records] == [
        ("WARNING", "(pid=7) Segmentation fault\n(pid=7) \tat 0")
    ]
