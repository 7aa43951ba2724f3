import pytest

from histories import CROWD, Twin, make_events
from hosted import InFolder


@pytest.fixture
def world(tmp_path):
    (tmp_path / "store").mkdir()
    return InFolder(tmp_path / "store")


@pytest.fixture
def twin(world):
    """With a replaced partition, a flushed log and one that is not."""
    twin = Twin(world.writable)
    for number in range(2):
        twin.load(make_events(number, 300, CROWD, first_id=1000 * number), "day")
        world.send("t", twin.sent(make_events(number + 5, 50, CROWD, first_id=1000 * number + 500)))
    return twin
