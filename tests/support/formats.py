"""The formats that the shared cases run on."""

from nybble.formats.weight import FORMATS

# The widths of trellis codes differ only in their kernels, and tests/ops/test_groups.py has all.
DISTINCT = [name for name, cls in FORMATS.items() if not cls.is_rotated or cls.bits == 4]
