import pytest

from tests.agents.stand_in import StandIn


@pytest.fixture(scope="package")
def running_stand_in():
    with StandIn() as server:
        yield server


@pytest.fixture
def server(running_stand_in):
    """V4's formats over scripted tokens."""
    running_stand_in.play()
    return running_stand_in
