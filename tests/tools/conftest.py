"""Tools that are built on bitsandbytes. `make test-tools` installs them, and runs these."""

import pytest

import nybble

from support import tiny_models

collect_ignore_glob = [] if nybble.compat.is_installed() else ["test_*.py"]


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # some tools leave caches in the current folder
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "UNSLOTH_DISABLE_STATISTICS"):
        monkeypatch.setenv(name, "1")


@pytest.fixture
def llama_folder(tmp_path):
    model = tiny_models.llama(hidden_size=256, intermediate_size=512)
    return tiny_models.save(model, tmp_path / "llama")
