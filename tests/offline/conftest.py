import pytest

from lockstep import Engine
from tests.server.process import V3

SETTINGS = {"device": "cpu", "dtype": "float32", "cpu_threads": 1, "max_total_tokens": 16384, "skip_self_check": True}


@pytest.fixture(scope="package")
def engine():
    """The toy V3, speculating, with a queue that a small batch overfills."""
    sizes = {"max_running_requests": 16, "max_queued_requests": 16}
    with Engine(V3, speculative_algorithm="NEXTN", enable_return_routed_experts=True, **SETTINGS, **sizes) as running:
        yield running
