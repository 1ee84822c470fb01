"""AdamW (Loshchilov and Hutter, 2017)."""

from nybble.optim.adam import AdamBase


class AdamW(AdamBase, defaults={"weight_decay": 1e-2}):
    """Adam with weight decay that bypasses the averages."""


class AdamW4bit(AdamW, bits=4, defaults={"optim_bits": 32}): ...


class AdamW8bit(AdamW, bits=8, defaults={"optim_bits": 32}): ...


class AdamW32bit(AdamW, bits=32, defaults={"optim_bits": 32}): ...


class PagedAdamW(AdamW, paged=True): ...


class PagedAdamW8bit(AdamW8bit, bits=8, paged=True, defaults={"optim_bits": 32}): ...


class PagedAdamW32bit(AdamW32bit, bits=32, paged=True, defaults={"optim_bits": 32}): ...
