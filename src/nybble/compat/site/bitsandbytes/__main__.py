"""`python -m bitsandbytes` checks the installation."""

from nybble.cli import main

raise SystemExit(main(["doctor"]))
