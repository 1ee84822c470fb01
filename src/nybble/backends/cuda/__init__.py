"""The one kernel that Triton cannot express, in CUDA C++ that NVRTC compiles at its first use.

It is a part of the Triton backend, whose own kernels take over where it does not apply.
"""
