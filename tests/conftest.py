import asyncio
import gc
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import mutoscope
from collector import Collector
from fleet import Fleet
from histories import Twin
from mutoscope.models.spec import find_model
from mutoscope.protocol.setup import Setup
from mutoscope.sequences import Store
from stacks import Postgres, Stack

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # as the command does

# The first file compiles numba's kernels, before any other process would do so too.
COMPUTING = "sequences/scan/test_scans.py models sequences join traffic replication media"
WAITING = "stack ledger services web infra live docs promises cli client"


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


@pytest.fixture(scope="module")
def shared_fleet(tmp_path_factory):
    """A gateway, a router and one worker, for tests that leave them as they found them.

    Like the other shared services it ends with its file, as even idle ones use the processor.
    The router learns costs from earlier tests' jobs, so its wait is one that no cost can exceed.
    """
    with Fleet(tmp_path_factory.mktemp("fleet")) as started:
        started.start("gateway", "router --max-wait 3600", "worker --model stand_ins:Scripted")
        yield started


@pytest.fixture
async def client(shared_fleet):
    async with mutoscope.connect(shared_fleet.url) as connected:
        own = asyncio.all_tasks()
        yield connected
        # A test that fails half-way must not leave its job on the shared worker.
        if left := asyncio.all_tasks() - own:
            for task in left - {asyncio.current_task()}:
                task.cancel()
            await asyncio.sleep(0.1)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A store and a connector. Tests share its folder, `served.store`, with a table each."""
    with Fleet(tmp_path_factory.mktemp("served")) as started:
        started.store = started.folder / "store"
        started.start("store", "connector", MUTOSCOPE_STORE=str(started.store))
        yield started


@pytest.fixture(scope="module", params=["embedded", "nats", "flight"])
def store(request, served):
    """The same folder, read in each of the three ways."""
    served.store.mkdir(exist_ok=True)
    if request.param == "embedded":
        opened = Store.open(served.store)
    else:
        opened = Store.connect(served.url, flight=request.param == "flight")
    with opened:
        yield opened


@pytest.fixture
def new_twin(served):
    return lambda: Twin(served.store, f"t{uuid.uuid4().hex}")


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """`mutoscope up` with one worker, for tests that leave it as they found it."""
    with Stack(tmp_path_factory.mktemp("stack"), "--max-wait", "3600") as started:
        yield started


@pytest.fixture(scope="session")
def builtin():
    model = find_model("builtin", Setup(compile=False))
    model.load("cpu")
    return model


@pytest.fixture
def postgres(tmp_path):
    with Postgres(tmp_path) as started:
        yield started


@pytest.fixture
def collector():
    with Collector() as started:
        yield started.settings, started.spans


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not pytest.importorskip("torch").cuda.is_available():
            pytest.skip("needs a CUDA device")
        print(pytest.importorskip("benchmarks.encoders").use_random_encoders_if_offline())


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all of torch and diffusers


def pytest_collection_modifyitems(items):
    """Files that compute alternate with files that mostly wait, so that every core has work.

    Of each kind the longest go first, so that no process is left running one alone at the end.
    """
    files, places = sorted({item.path for item in items}), {}
    for folders in (COMPUTING, WAITING):
        roots = [Path(__file__).parent / folder for folder in folders.split()]
        own = dict.fromkeys(file for root in roots for file in files if file.is_relative_to(root))
        places |= {file: number / len(own) for number, file in enumerate(own)}
    items.sort(key=lambda item: (places.get(item.path, 1), item.path))
