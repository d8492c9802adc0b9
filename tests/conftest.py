import os
import sys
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


@pytest.fixture(autouse=True)
def one_chart(request, monkeypatch):
    """Drawing every chart takes longer than a tiny run does, so only the report's own tests pay for it."""
    if request.path.name != "test_report.py" and (report := sys.modules.get("nanocapo.run.report")):
        monkeypatch.setattr(report, "_CHARTS", report._CHARTS[:1])


@pytest.fixture
def small_models_too(monkeypatch):
    from nanocapo import cpu
    from nanocapo.engine import _products, _swaps

    monkeypatch.setattr(_products, "_SMALLEST", 0)
    monkeypatch.setattr(cpu, "_SMALLEST_PACKED", 0)
    monkeypatch.setattr(_swaps, "_NARROWEST_FOR_KERNELS", 0)
