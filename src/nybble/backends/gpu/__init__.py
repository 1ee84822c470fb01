"""GPU kernels in Triton. With TRITON_INTERPRET=1 they also run on CPU tensors, slowly."""

from nybble.backends import Backend, by_name
from nybble.backends.reference import SHARED_KERNELS
from nybble.errors import BackendError, BackendMissing


def load() -> Backend:
    try:
        import triton
    except ModuleNotFoundError as error:
        raise BackendMissing(f"Triton is not installed ({error})") from error
    except ImportError as error:
        raise BackendError(f"Triton cannot be imported ({error})") from error
    from nybble.backends.gpu.blockwise import centered
    from nybble.backends.gpu.blockwise import codec as blockwise
    from nybble.backends.gpu.four_bit import codec as four_bit
    from nybble.backends.gpu.four_bit import product as four_bit_matmul
    from nybble.backends.gpu.int8 import product as int8
    from nybble.backends.gpu.optimizer import step as optimizer
    from nybble.backends.gpu.runtime.launch import INTERPRETED

    kernels = by_name(
        [
            *blockwise.KERNELS,
            *centered.KERNELS,
            *four_bit.KERNELS,
            *four_bit_matmul.KERNELS,
            *int8.KERNELS,
            *optimizer.KERNELS,
            *SHARED_KERNELS,
        ]
    )
    if INTERPRETED:
        return Backend(f"Triton {triton.__version__}, interpreted", ("cpu", "cuda"), kernels)
    return Backend(f"Triton {triton.__version__}", ("cuda", "xpu"), kernels)
