import gc
import os
from pathlib import Path

import pytest

from hwexport.tools.libraries import load_cxx_runtime

load_cxx_runtime()  # before NumPy, or the validation layer cannot load
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tests themselves run in parallel
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
gc.set_threshold(50_000)  # as the command line does


@pytest.fixture(scope="session")
def models():
    """The folder of published models, which are not ours to commit."""
    if not os.environ.get("HWEXPORT_MODELS"):
        pytest.skip("HWEXPORT_MODELS does not name a folder of published models")
    return Path(os.environ["HWEXPORT_MODELS"])


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
