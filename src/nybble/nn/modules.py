"""The path that bitsandbytes keeps the layers under."""

from nybble.formats.quant_state import QuantState  # noqa: F401
from nybble.nn import *  # noqa: F403
