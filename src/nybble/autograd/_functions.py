"""The path that bitsandbytes keeps these names under."""

from nybble.autograd import *  # noqa: F403
