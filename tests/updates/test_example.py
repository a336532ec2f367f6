import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_on_rollouts.py"


def train(algorithm):
    command = [sys.executable, EXAMPLE, "--speculative-algorithm", algorithm]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    num_accepted = int(re.search(r"(\d+) drafts were accepted", run.stderr)[1])
    assert (num_accepted > 0) == (algorithm != "NONE")
    return run.stdout


@pytest.mark.slow
def test_the_example_learns_and_its_run_does_not_depend_on_speculation():
    log = train("NGRAM")
    rewards = [float(reward) for reward in re.findall(r"reward (\S+)", log)]
    assert rewards[-1] > 1.5 * rewards[0] > 0
    assert len(set(re.findall(r"weights (\S+)", log))) == len(rewards)
    assert train("NONE") == log
