"""Running Python in a process of its own."""

import os
import subprocess
import sys


def run_python(*arguments, **environment):
    """A variable that is given as None is removed."""
    merged = {
        name: value for name, value in (os.environ | environment).items() if value is not None
    }
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=merged, capture_output=True, text=True, check=False)
