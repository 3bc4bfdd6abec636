import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "grpo.py"


@pytest.mark.slow
def test_the_reward_rises():
    run = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True, check=True)
    print(run.stdout)
    rewards = [float(found) for found in re.findall(r"reward ([\d.]+)", run.stdout)]
    assert len(rewards) == 12
    assert sum(rewards[-3:]) > 1.5 * sum(rewards[:3])


@pytest.mark.slow
def test_a_group_of_one_is_refused():
    command = [sys.executable, SCRIPT, "--group-size", "1", "--steps", "0"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "--group-size must be at least 2" in run.stderr
