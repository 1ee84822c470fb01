"""GPU kernels in Triton. With TRITON_INTERPRET=1 they also run on CPU tensors, slowly."""

import importlib.util

from nybble.backends import Backend, by_name
from nybble.backends.reference import SHARED
from nybble.errors import BackendError, BackendMissing

_CURE = "it comes with PyTorch's GPU builds for Linux, which also run under WSL"


def load() -> Backend:
    try:
        import triton
    except ModuleNotFoundError as error:
        raise BackendMissing(f"Triton is not installed ({error}); {_CURE}") from error
    except ImportError as error:
        raise BackendError(f"Triton cannot be imported ({error})") from error
    from nybble.backends.gpu.blockwise.centered import quantize_centered
    from nybble.backends.gpu.blockwise.codec import dequantize_blockwise, quantize_blockwise
    from nybble.backends.gpu.decoder.attention import attend, store_and_attend
    from nybble.backends.gpu.decoder.between import add_and_norm, gated, rotate_and_store
    from nybble.backends.gpu.experts.routing import add_experts, route
    from nybble.backends.gpu.four_bit.codec import dequantize_4bit, quantize_4bit
    from nybble.backends.gpu.four_bit.joined import joined_linear, project
    from nybble.backends.gpu.four_bit.product import matmul_4bit
    from nybble.backends.gpu.groups import product as groups
    from nybble.backends.gpu.int8.product import int8_linear, int8_matmul, int8_quantize_rows
    from nybble.backends.gpu.optimizer.step import optimizer_measure, optimizer_step
    from nybble.backends.gpu.runtime.fallback import check_toolchain, or_reference
    from nybble.backends.gpu.training import adapters, between, eight_bit, loss
    from nybble.internals.triton import INTERPRETED

    if not INTERPRETED:
        check_toolchain()
    own = by_name(
        [
            *(quantize_blockwise, quantize_centered, dequantize_blockwise),
            *(quantize_4bit, dequantize_4bit, matmul_4bit, *groups.PLANNERS, route, add_experts),
            *(int8_quantize_rows, int8_matmul, int8_linear),
            *(optimizer_step, optimizer_measure),
            *(add_and_norm, gated, rotate_and_store, attend, store_and_attend),
            *(joined_linear, project, *adapters.PLANNERS),
            *(*between.PLANNERS, *eight_bit.PLANNERS, loss.cross_entropy),
        ]
    )
    kernels = SHARED | {name: or_reference(name, planner) for name, planner in own.items()}
    if INTERPRETED:
        return Backend(f"Triton {triton.__version__}, interpreted", ("cpu", "cuda"), kernels)
    # Intel's build of Triton has the same name as the usual one, which pip may put in its place.
    is_intels = importlib.util.find_spec("triton.backends.intel") is not None
    devices = ("cuda", "xpu") if is_intels else ("cuda",)
    return Backend(f"Triton {triton.__version__}", devices, kernels)
