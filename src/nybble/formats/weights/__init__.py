"""The weight formats, one file each. To add one, write its file and register it here."""

from nybble.formats.weight import ALL_FORMATS, register
from nybble.formats.weights.four_bit import FP4, NF4
from nybble.formats.weights.fp8 import FP8
from nybble.formats.weights.grouped import Grouped
from nybble.formats.weights.int4 import Int4, SymmetricInt4
from nybble.formats.weights.int8 import Int8
from nybble.formats.weights.trellis import WIDTHS

register(NF4, FP4, Int8, Int4, SymmetricInt4, FP8, *WIDTHS)
ALL_FORMATS[Grouped.name] = Grouped
