"""Run a program, and the interpreters that it starts, with nybble in place of bitsandbytes."""

import argparse
import os
import shutil
import signal
import subprocess
import sys

from nybble import compat
from nybble.acceleration import accelerating

_NOT_FOUND = 127  # as a shell has it


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "nybble run [--accelerate] [--experts] (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]"
    )
    parser.add_argument(
        "--accelerate",
        action="store_true",
        help="make models generate and train faster",
    )
    parser.add_argument(
        "--experts", action="store_true", help="let a BitsAndBytesConfig quantize fused experts too"
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="as in `python -m`")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, help="a Python script, or a command such as torchrun"
    )
    parser.set_defaults(fail=parser.error)


def run(arguments: argparse.Namespace) -> int:
    words = [*(arguments.module or ()), *arguments.program]
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        arguments.fail("name a script, a module or a command")
    if arguments.module is not None:
        command = [sys.executable, "-m", *words]
    elif (executable := _executable(words[0])) is not None:
        command = [executable, *words[1:]]
    elif os.path.exists(words[0]):
        command = [sys.executable, *words]
    else:
        print(f"nybble: error: there is no script or command {words[0]!r}", file=sys.stderr)
        return _NOT_FOUND
    environment = compat.environment(experts=arguments.experts)
    if arguments.accelerate:
        environment = accelerating(environment)
    try:
        if sys.platform == "win32":  # where `execve` would return to the shell at once
            signal.signal(signal.SIGINT, lambda *_: None)  # the console tells the program too
            return subprocess.call(command, env=environment)
        # The program takes this process's place, so its signals and its exit code need no relaying.
        os.execve(command[0], command, environment)
    except OSError as error:
        print(f"nybble: error: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND


def _executable(name: str) -> str | None:
    """Commands of this interpreter's environment come first, even if it is not activated."""
    if name.endswith(".py"):
        return None
    if os.path.exists(name) and not os.path.dirname(name):
        name = os.path.join(os.curdir, name)
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    return shutil.which(name, path=path)
