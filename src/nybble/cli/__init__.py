"""The `nybble` command. Each subcommand is a module that parses, calls and prints."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

import torch

import nybble
from nybble.cli import chat, doctor, eval, generate, merge, quantize, run, tune
from nybble.cli.arguments import avoid_slow_gpu
from nybble.errors import BackendError, ModelError

# As a shell reports them.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"nybble: error: {message}; see `{self.prog} --help`\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="nybble", description=nybble.__doc__)
    parser.add_argument("--version", action="version", version=f"nybble {nybble.__version__}")
    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )
    for command in (generate, chat, quantize, eval, merge, run, doctor, tune):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


@contextlib.contextmanager
def _ending_as_by_ctrl_c() -> Iterator[None]:
    """Let SIGTERM and SIGHUP clean up too. One that is ignored, as under nohup, stays so."""
    with contextlib.ExitStack() as stack:
        for number in signal.Signals:
            if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
                with contextlib.suppress(ValueError):  # outside the main thread
                    signal.signal(number, signal.default_int_handler)
                    stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        with _ending_as_by_ctrl_c():
            avoid_slow_gpu(arguments)
            return arguments.run(arguments)
    except (BackendError, ModelError, torch.OutOfMemoryError) as error:
        print(f"nybble: error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it on exit
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _INTERRUPTED
