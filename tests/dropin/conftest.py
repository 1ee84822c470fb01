"""Other libraries on nybble. These run only under `nybble run -m pytest tests/dropin`."""

import pytest

import nybble

from support import tiny_models

collect_ignore_glob = [] if nybble.compat.is_installed() else ["test_*.py"]


@pytest.fixture
def llama_folder(tmp_path):
    return tiny_models.save(tiny_models.llama(), tmp_path / "llama")
