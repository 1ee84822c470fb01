"""The C library, and the kind of GPU that PyTorch was built for."""

import torch

from nybble.compat.c_library import lib as lib

HIP_ENVIRONMENT = torch.version.hip is not None
BNB_BACKEND = "ROCm" if HIP_ENVIRONMENT else "CUDA" if torch.version.cuda else "CPU"
