import pytest
from hypothesis import settings

import mutoscope
from fleet import Fleet

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    """A developer's own stack, or collector, must never see a test."""
    for name in Fleet.outside_settings():
        monkeypatch.delenv(name)


@pytest.fixture
def fleet(tmp_path):
    """A nats-server with no services yet, for a test that breaks things."""
    with Fleet(tmp_path) as started:
        yield started


@pytest.fixture(scope="session")
def shared_fleet(tmp_path_factory):
    """A gateway, a router and one worker, for tests that leave them as they found them."""
    with Fleet(tmp_path_factory.mktemp("fleet")) as started:
        started.start("gateway", "router --max-wait 20", "worker --model stand_ins:Scripted")
        yield started


@pytest.fixture
async def client(shared_fleet):
    async with mutoscope.connect(shared_fleet.url) as connected:
        yield connected
