import os
import tempfile

import pytest

# Set before torch is imported, and inherited by the scripts that tests start.
_cache = tempfile.TemporaryDirectory(prefix="nanocapo-tests-")
os.environ |= {"NANOCAPO_CACHE": _cache.name, "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="session")
def smoke_run(tmp_path_factory):
    """The folder of a finished smoke run. Read it, and do not change it."""
    from common import train

    run = tmp_path_factory.mktemp("smoke") / "run"
    train("smoke", f"out={run}")
    return run


@pytest.fixture(scope="session")
def warm_model(smoke_run):
    """A tiny model that writes tool calls most of the time."""
    return str(smoke_run / "warm" / "model")
