"""The path that bitsandbytes keeps the layers under."""

from nybble.formats.layouts import INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING  # noqa: F401
from nybble.formats.quant_state import QuantState  # noqa: F401
from nybble.nn import *  # noqa: F403
from nybble.nn.bnb.layers4bit import fix_4bit_weight_quant_state_from_module  # noqa: F401
