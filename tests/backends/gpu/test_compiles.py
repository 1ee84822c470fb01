import os
from pathlib import Path

from support.processes import run_python


def test_the_shipped_kernels_compile():
    """In a process of its own, because this one has Triton's interpreter switched on.

    `make test-gpu-builds` takes the other GPUs, and other versions of Triton.
    """
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    result = run_python(
        "-m", "support.compile_all", "sm_90", TRITON_INTERPRET=None, PYTHONPATH=path
    )
    assert result.returncode == 0, result.stderr[-4000:]
    assert int(result.stdout) >= 20
