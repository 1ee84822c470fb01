"""The path that bitsandbytes keeps the layers under."""

from nybble.nn import *  # noqa: F403
