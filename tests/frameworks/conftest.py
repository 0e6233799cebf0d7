import os

import pytest
from rig import CLIENT, LocalPool, Pool, wait_until

# The frameworks must call nobody.
os.environ |= CLIENT | {
    "HARBOR_TELEMETRY": "0",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "STRIX_TELEMETRY": "0",
}
BROKER = os.environ.pop("LONGSHORE_AMQP_URL")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("quick") and item.callspec.params["pool"] == "broker":
            item.own_markers = [mark for mark in item.own_markers if mark.name != "quick"]


@pytest.fixture(scope="module", params=["local", "broker"])
def pool(request, tmp_path_factory):
    """The environment leads to it, which is how an adapter finds it."""
    directory = tmp_path_factory.mktemp("pool")
    pool = LocalPool(directory) if request.param == "local" else Pool(BROKER, directory)
    (pool.directory / "profiles").mkdir(exist_ok=True)
    if request.param == "broker":
        pool.start_worker("--profiles", pool.directory / "profiles", "--max-ttl", "30s")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (pool.env | {"XDG_DATA_HOME": str(directory)}).items():
            patch.setenv(name, value)
        yield pool
    pool.close()


@pytest.fixture
def no_leak(pool):
    yield
    wait_until("the sandboxes to go", lambda: not pool.containers())
