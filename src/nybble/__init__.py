"""Low-bit tensors, layers and optimizers for PyTorch."""

from nybble import autograd, compat, functional, nn, optim, research, utils
from nybble.acceleration import accelerate
from nybble.autograd import (
    GlobalOutlierPooler,
    MatMul4Bit,
    MatMul8bitLt,
    MatmulLtState,
    bmm_cublas,
    matmul,
    matmul_4bit,
    matmul_cublas,
    mm_cublas,
)
from nybble.generation.answers import generate, stream
from nybble.generation.cache import Cache
from nybble.models import (
    MergeReport,
    QuantizationReport,
    load_model,
    merge_lora,
    quantize_model,
    register_readers,
)
from nybble.nn import modules
from nybble.ops.selection import use_backend
from nybble.optim import adam
from nybble.version import __version__ as __version__

# What libraries ask of bitsandbytes. The reference backend runs wherever PyTorch does.
features = {"multi_backend"}
supported_torch_devices = {"cpu", "cuda", "xpu", "hpu", "npu", "mps"}

__all__ = [
    "Cache",
    "GlobalOutlierPooler",
    "MatMul4Bit",
    "MatMul8bitLt",
    "MatmulLtState",
    "MergeReport",
    "QuantizationReport",
    "accelerate",
    "adam",
    "autograd",
    "bmm_cublas",
    "compat",
    "features",
    "functional",
    "generate",
    "load_model",
    "matmul",
    "matmul_4bit",
    "matmul_cublas",
    "merge_lora",
    "mm_cublas",
    "modules",
    "nn",
    "optim",
    "quantize_model",
    "register_readers",
    "research",
    "stream",
    "supported_torch_devices",
    "use_backend",
    "utils",
]


def __getattr__(name: str) -> type:
    if name != "NybbleConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from nybble.models.hub.quantizer import NybbleConfig  # which needs transformers

    return NybbleConfig
