"""AdamW (Loshchilov and Hutter, 2017)."""

from nybble.optim.adam import AdamBase
from nybble.optim.engine.variants import variant, with_defaults


@with_defaults(weight_decay=1e-2)
class AdamW(AdamBase):
    """Adam with weight decay that bypasses the averages."""


@variant(bits=8, optim_bits=32)
class AdamW8bit(AdamW): ...


@variant(bits=32, optim_bits=32)
class AdamW32bit(AdamW): ...


@variant(paged=True)
class PagedAdamW(AdamW): ...


@variant(bits=8, paged=True, optim_bits=32)
class PagedAdamW8bit(AdamW8bit): ...


@variant(bits=32, paged=True, optim_bits=32)
class PagedAdamW32bit(AdamW32bit): ...
