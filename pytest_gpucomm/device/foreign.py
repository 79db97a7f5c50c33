"""Other libraries' arrays, seen as buffers."""

from functools import cache
from typing import Any

import numpy as np

from pytest_gpucomm.device.buffer import Buffer
from pytest_gpucomm.device.place import RawHost
from pytest_gpucomm.device.raw_gpu import RawGpu
from pytest_gpucomm.errors import BadInput


def as_buffer(array: Any) -> Buffer:
    """Return one of our buffers as it is, or a view of a contiguous CuPy, PyTorch or NumPy array."""
    if isinstance(array, Buffer):
        return array
    if hasattr(array, "data_ptr"):  # PyTorch's array interfaces refuse bfloat16, and tensors that need gradients.
        _require_contiguous(array.is_contiguous())
        if array.device.type not in ("cpu", "cuda"):
            raise BadInput(f"a tensor must be on the host or a CUDA device, not on {array.device}")
        place = _gpu(array.device.index) if array.is_cuda else RawHost()
        return Buffer(place, array.data_ptr(), array.numel() * array.element_size(), array)
    if interface := getattr(array, "__cuda_array_interface__", None):
        from pytest_gpucomm.device.cuda import cuda_driver

        ptr = interface["data"][0]
        layout = _layout(interface)
        _require_contiguous(layout.flags.forc)
        return Buffer(_gpu(cuda_driver().device_of(ptr)) if layout.size else RawHost(), ptr, layout.nbytes, array)
    if not isinstance(array, np.ndarray):
        try:
            array = np.asarray(memoryview(array))
        except TypeError:
            raise BadInput(f"expected a buffer or a CuPy, PyTorch or NumPy array, not {type(array).__name__}") from None
    _require_contiguous(array.flags.forc)
    if array.dtype.hasobject:
        raise BadInput("an array of Python objects holds pointers, not data")
    return Buffer(RawHost(), array.ctypes.data, array.nbytes, array)


def writable(buffer: Buffer) -> Buffer:
    """Return the buffer, unless it is a view of a read-only array."""
    if isinstance(buffer.owner, np.ndarray) and not buffer.owner.flags.writeable:
        raise BadInput("the array is read-only")
    return buffer


def _layout(interface: dict[str, Any]) -> Any:
    """Return a NumPy array of the same shape and strides. Its memory is never touched."""
    described = {key: interface.get(key) for key in ("shape", "typestr", "strides")}
    return np.asarray(type("Layout", (), {"__array_interface__": described | {"data": (1, True), "version": 3}})())


def _require_contiguous(contiguous: bool) -> None:
    if not contiguous:
        raise BadInput(
            "the array is not contiguous: pass each contiguous piece, with offset= set to its position in the data"
        )


@cache
def _gpu(index: int) -> RawGpu:
    from pytest_gpucomm.device.cuda import cuda_driver

    return RawGpu(cuda_driver(), index)
