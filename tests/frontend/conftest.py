import pytest

from lockstep.frontend.text import FrontendSettings
from tests.agents.stand_in import StandIn


@pytest.fixture(scope="package")
def scripted():
    """V4's routes, prompts and parsers over scripted tokens, with a context of 2,048."""
    with StandIn(context_length=2048) as running:
        yield running


@pytest.fixture(scope="package")
def truncating():
    with StandIn(context_length=2048, frontend=FrontendSettings(allow_auto_truncate=True)) as running:
        yield running
