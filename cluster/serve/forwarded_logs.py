"""Prints what Ray forwards from the cluster's processes, in the one log format.

Ray would put a prefix before each line, and merge similar lines, which breaks JSON.
"""

import io
import logging
import re
import sys
from typing import Any

from outrider.cluster.metrics.log_format import starts_an_entry
from outrider.cluster.serve.ray_internals import print_worker_logs, replace_log_printer

logger = logging.getLogger(__name__)

_COLOR = re.compile(r"\x1b\[[\d;]*m")


def take_over_rays_logs() -> None:
    """Call it before `ray.init`."""
    replace_log_printer(print_batch)
    for name in ("ray", "ray.serve"):  # Ray's own messages in this process
        logging.getLogger(name).handlers, logging.getLogger(name).propagate = [], True


def print_batch(batch: dict[str, Any], ignore_prefix: bool) -> None:
    """Our own lines pass as they are. Others, such as NCCL's or a crash's, become a log entry."""
    others: dict[str, Any] = batch | {"lines": []}
    is_ours = False
    for line in batch["lines"]:
        is_ours = starts_an_entry(line) or (is_ours and line.startswith("\t"))
        if is_ours:
            sys.stderr.write(f"{line}\n")
        else:
            others["lines"].append(line)
    printed = io.StringIO()  # Ray adds the lines' source, and drops the autoscaler's chatter
    print_worker_logs(others, printed)
    if text := _COLOR.sub("", printed.getvalue()).rstrip():
        is_problem = batch["is_err"] or batch["pid"] == "raylet"
        logger.log(logging.WARNING if is_problem else logging.INFO, "%s", text)
