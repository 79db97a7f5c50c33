"""Demangles the names of kernels, and recognises the kernels of libraries that never communicate."""

import re

_MANGLED_START = re.compile(r"_Z(N?)L?")
_LENGTH = re.compile(r"L?([0-9]+)")
_COMPUTE_LIBRARIES = re.compile(
    r"(at|at_cuda_detail|cub|thrust|cudnn\w*|cublas\w*|pytorch_flash)::|internal::gemvx|nvjet_|sm[0-9]+_xmma_"
    r"|(volta|turing|ampere)_\w*(gemm|cudnn)|gem[mv](2[NT]|k1?|NSP|SN_[NT]+)_kernel|splitKreduce_kernel|fmha_cutlass"
    r"|elementwise_kernel_with_index$|cudnn_generated|triton_(poi|red|per|tem|for)_fused"
    r"|cupy_(\w+__|cub_|(fill|sum|prod|min|max|mean|any|all)(_with_dtype)?$)"
)
_CUBLAS_CUTLASS = re.compile(r"_ZN7cutlass\dKernel2?I[0-9]+cutlass_[0-9]+_")  # cuBLAS's instances of CUTLASS kernels


def readable_name(symbol: str) -> str:
    """Return a C++ kernel's qualified name, without its template arguments and parameters."""
    if not (start := _MANGLED_START.match(symbol)):
        return symbol
    position, is_nested = start.end(), bool(start[1])
    parts: list[str] = []
    while (is_nested or not parts) and (length := _LENGTH.match(symbol, position)):
        position = length.end() + int(length[1])
        parts.append(symbol[length.end() : position])
    return "::".join(part for part in parts if not part.startswith("_GLOBAL__N")) or symbol


def only_computes(symbol: str) -> bool:
    """Return whether a kernel belongs to a library whose kernels never wait for a peer, such as cuBLAS or ATen."""
    return bool(_COMPUTE_LIBRARIES.match(readable_name(symbol)) or _CUBLAS_CUTLASS.match(symbol))
