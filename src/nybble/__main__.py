"""`python -m nybble` is the command line; with no arguments it runs `nybble doctor`."""

import sys

from nybble.cli import main

if __name__ == "__main__":
    arguments = sys.argv[1:]
    sys.exit(main(["doctor", *arguments] if arguments in ([], ["--json"]) else arguments))
