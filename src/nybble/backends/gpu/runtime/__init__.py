"""Compiling and launching kernels, and the device functions that all of them share."""
