"""The tensor API, under the names of `bitsandbytes.functional`."""

from nybble.formats.codebooks import (
    create_dynamic_map,
    create_fp8_map,
    create_linear_map,
    create_normal_map,
)
from nybble.formats.four_bit import get_4bit_type
from nybble.formats.json_blob import pack_dict_to_tensor, unpack_tensor_to_dict
from nybble.formats.quant_state import QuantState
from nybble.formats.sparse import COOSparseTensor, CSCSparseTensor, CSRSparseTensor
from nybble.functional.blockwise import dequantize_blockwise
from nybble.functional.devices import has_avx512bf16, is_on_gpu, post_call, pre_call
from nybble.functional.four_bit import (
    dequantize_4bit,
    dequantize_fp4,
    dequantize_nf4,
    gemv_4bit,
    quantize_4bit,
    quantize_fp4,
    quantize_nf4,
)
from nybble.functional.int8 import (
    int8_double_quant,
    int8_linear_matmul,
    int8_mm_dequant,
    int8_vectorwise_dequant,
    int8_vectorwise_quant,
)
from nybble.functional.legacy.call_forms import (
    optimizer_update_8bit_blockwise,
    optimizer_update_32bit,
    quantize_blockwise,
)
from nybble.functional.legacy.constants import C, dtype2bytes, name2qmap, prod
from nybble.functional.legacy.double_quant import double_quant, get_colrow_absmax
from nybble.functional.legacy.histogram import histogram_scatter_add_2d
from nybble.functional.legacy.igemm import batched_igemm, check_matmul, igemm
from nybble.functional.legacy.layouts import (
    extract_outliers,
    get_special_format_str,
    get_transform_buffer,
    igemmlt,
    mm_dequant,
    nvidia_transform,
    transform,
)
from nybble.functional.legacy.optimizer import optimizer_update_8bit, percentile_clipping
from nybble.functional.legacy.quantiles import create_quantile_map, estimate_quantiles
from nybble.functional.legacy.sparse import (
    coo2csc,
    coo2csr,
    coo_zeros,
    spmm_coo,
    spmm_coo_very_sparse,
)
from nybble.functional.legacy.unscaled import (
    dequantize,
    dequantize_no_absmax,
    quantize,
    quantize_no_absmax,
)
from nybble.functional.legacy.vectorwise import (
    dequant_min_max,
    vectorwise_dequant,
    vectorwise_mm_dequant,
    vectorwise_quant,
)
from nybble.functional.paging import (
    FIRST_CUDA_DEVICE,
    GlobalPageManager,
    _mul,
    arange,
    elementwise_func,
    fill,
    get_paged,
    get_ptr,
    prefetch_tensor,
)

__all__ = [
    "FIRST_CUDA_DEVICE",
    "C",
    "COOSparseTensor",
    "CSCSparseTensor",
    "CSRSparseTensor",
    "GlobalPageManager",
    "QuantState",
    "_mul",
    "arange",
    "batched_igemm",
    "check_matmul",
    "coo2csc",
    "coo2csr",
    "coo_zeros",
    "create_dynamic_map",
    "create_fp8_map",
    "create_linear_map",
    "create_normal_map",
    "create_quantile_map",
    "dequant_min_max",
    "dequantize",
    "dequantize_4bit",
    "dequantize_blockwise",
    "dequantize_fp4",
    "dequantize_nf4",
    "dequantize_no_absmax",
    "double_quant",
    "dtype2bytes",
    "elementwise_func",
    "estimate_quantiles",
    "extract_outliers",
    "fill",
    "gemv_4bit",
    "get_4bit_type",
    "get_colrow_absmax",
    "get_paged",
    "get_ptr",
    "get_special_format_str",
    "get_transform_buffer",
    "has_avx512bf16",
    "histogram_scatter_add_2d",
    "igemm",
    "igemmlt",
    "int8_double_quant",
    "int8_linear_matmul",
    "int8_mm_dequant",
    "int8_vectorwise_dequant",
    "int8_vectorwise_quant",
    "is_on_gpu",
    "mm_dequant",
    "name2qmap",
    "nvidia_transform",
    "optimizer_update_8bit",
    "optimizer_update_8bit_blockwise",
    "optimizer_update_32bit",
    "pack_dict_to_tensor",
    "percentile_clipping",
    "post_call",
    "pre_call",
    "prefetch_tensor",
    "prod",
    "quantize",
    "quantize_4bit",
    "quantize_blockwise",
    "quantize_fp4",
    "quantize_nf4",
    "quantize_no_absmax",
    "spmm_coo",
    "spmm_coo_very_sparse",
    "transform",
    "unpack_tensor_to_dict",
    "vectorwise_dequant",
    "vectorwise_mm_dequant",
    "vectorwise_quant",
]
