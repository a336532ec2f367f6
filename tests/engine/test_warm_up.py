"""On a GPU, nothing is compiled or recorded once the engine has started."""

import pytest

from lockstep.bench.trace import late_work
from tests.engine.driving import run, run_alone
from tests.engine.test_promise import DRAFTERS, speculating, workload


@pytest.mark.gpu
@pytest.mark.parametrize(("toy", "algorithm"), [*DRAFTERS.items(), ("deepseek-v3", "NGRAM")])
def test_serving_needs_nothing_that_start_up_left_out(toy, algorithm):
    core = speculating(toy, "cuda", speculative_algorithm=algorithm)
    with late_work(core.runner) as late:
        run(core, workload(toy), arrivals=range(0, 48, 3))
        run_alone(core, workload(toy)[:5])
    assert late == []


def test_the_cpu_records_as_it_serves():
    core = speculating("deepseek-v3", "cpu")
    with late_work(core.runner) as late:
        run(core, workload("deepseek-v3")[:1])
    assert "a graph" in late
