"""Kernels for training. None is compiled anew for another number of tokens."""
