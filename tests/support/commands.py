"""The `outrider` command, in this process."""

import shlex

from outrider.cli.flags import read_flags
from outrider.cli.main import main, parse_command
from outrider.configs.settings import Settings


def run(capsys, *words):
    """Returns the exit status, the output and the errors."""
    try:
        code = main([str(word) for word in words])
    except SystemExit as stop:
        code = stop.code
    return code, *capsys.readouterr()


def parse(line):
    """The settings of `outrider serve LINE`."""
    return read_flags(parse_command(["serve", *shlex.split(line)])[1], Settings)
