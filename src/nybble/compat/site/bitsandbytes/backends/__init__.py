"""Libraries look in here for bitsandbytes' own kernels, to patch them or to call them directly.

nybble has none of those, so the libraries keep to the public functions.
"""
