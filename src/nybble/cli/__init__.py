"""The `nybble` command. Each subcommand is a module that parses, calls and prints."""

import argparse
import sys
from collections.abc import Sequence

import torch

import nybble
from nybble.cli import doctor, eval, generate, merge, quantize, run
from nybble.errors import BackendError, ModelError

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nybble", description=nybble.__doc__)
    parser.add_argument("--version", action="version", version=f"nybble {nybble.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in (generate, quantize, eval, merge, run, doctor):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except (BackendError, ModelError, torch.OutOfMemoryError) as error:
        print(f"nybble: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _INTERRUPTED
