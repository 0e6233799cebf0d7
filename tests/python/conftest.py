import os
import tempfile

import pytest
from relay import Relay
from rig import IMAGE, LocalPool, Pool, service


@pytest.fixture
def new_pool(tmp_path):
    """Declares pools without workers. `scripts/test` provides the broker."""
    pools = []

    def declare(url=None, docker_host=None):
        pools.append(Pool(url or os.environ["LONGSHORE_AMQP_URL"], tmp_path, docker_host))
        return pools[-1]

    yield declare
    for pool in pools:
        pool.close()


def pytest_generate_tests(metafunc):
    """A test that takes `pool` runs through the broker, and again with `local()`."""
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    if "pool" in metafunc.fixturenames and "broker" not in marks:
        local = pytest.param("local", marks=[] if "both" in marks else [pytest.mark.slow])
        metafunc.parametrize("pool", ["broker", local], indirect=True)


@pytest.fixture
def local_pool(tmp_path, monkeypatch):
    pool = LocalPool(tmp_path)
    for name, value in pool.env.items():
        monkeypatch.setenv(name, value)
    yield pool
    pool.close()


@pytest.fixture
def pool(request):
    if getattr(request, "param", None) == "local":
        return request.getfixturevalue("local_pool")
    return request.getfixturevalue("new_pool")().start_worker()


@pytest.fixture
async def client(pool):
    async with pool.connect() as client:
        yield client


@pytest.fixture
async def box(client):
    async with client.sandbox(IMAGE) as box:
        yield box


@pytest.fixture
async def relay():
    async with Relay(os.environ["LONGSHORE_AMQP_URL"]) as relay:
        yield relay


@pytest.fixture
def private_broker():
    """Gives a function that takes an action of `scripts/services/broker`."""
    with tempfile.TemporaryDirectory() as directory:
        yield lambda action, *arguments: service("broker", action, directory, *arguments)
        service("broker", "stop", directory)


@pytest.fixture
def private_engine():
    """Gives a function that takes an action of `scripts/services/engine`."""
    # A socket's path must be short, and pytest's directories are not.
    directory = tempfile.mkdtemp(prefix="longshore-engine.")
    yield lambda action: service("engine", action, directory)
    service("engine", "remove", directory)
