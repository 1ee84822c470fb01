import os
from pathlib import Path

import pytest

from support.processes import run_python


@pytest.mark.parametrize("gpu", ["sm_80", "sm_90", "gfx942"])
def test_the_shipped_kernels_compile(gpu):
    """In a process of its own, because this one has Triton's interpreter switched on."""
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    result = run_python("-m", "support.compile_all", gpu, TRITON_INTERPRET=None, PYTHONPATH=path)
    assert result.returncode == 0, result.stderr[-4000:]
    assert int(result.stdout) >= 20
