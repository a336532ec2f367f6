"""Loading and launching the compiled kernels on PyTorch's current stream."""

import ctypes
import struct
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lockstep.errors import EngineError
from lockstep.ops.cuda.hopper import compiler
from lockstep.ops.cuda.hopper.compiler import Variant
from lockstep.ops.cuda.launch import compilers

SHARED_BYTES = 227 * 1024  # The most that a block may have. Each resident block costs its SM 1 KB more.

_compiling: dict[Variant, Future[bytes]] = {}


def launch(
    name: str, grid: int, threads: int, shared_bytes: int, args: Sequence[Tensor | float | None], **constants: int
) -> None:
    """Queue the kernel of the file `name`, which must call `await_inputs`. `args` are the fields of its `Args`."""
    variant = Variant(name, tuple(constants.items()))
    if pool := compilers.get():
        if variant not in _compiling:
            _compiling[variant] = pool.submit(compiler.cubin, variant)
        return
    kinds = "".join("f" if isinstance(arg, float) else "i" if isinstance(arg, int) else "P" for arg in args)
    fields = (arg.data_ptr() if isinstance(arg, Tensor) else 0 if arg is None else arg for arg in args)
    run(variant, grid, threads, shared_bytes, struct.pack(kinds + "0P", *fields))


def run(variant: Variant, grid: int, threads: int, shared_bytes: int, packed_args: bytes) -> None:
    cuda, config = _cuda(), _config(grid, threads, shared_bytes)
    config.hStream = cuda.CUstream(torch.cuda.current_stream().cuda_stream)
    buffer = ctypes.create_string_buffer(packed_args)
    pointer = ctypes.c_void_p(ctypes.addressof(buffer))
    _checked(cuda.cuLaunchKernelEx(config, _function(variant), ctypes.addressof(pointer), 0), variant)


def num_loaded() -> int:
    return _function.cache_info().currsize


@cache
def _cuda() -> Any:
    from cuda.bindings import driver

    return driver


def _checked(results: tuple[Any, ...], variant: Variant) -> Any:
    if results[0]:
        raise EngineError(f"the GPU kernel {variant} failed: {results[0].name}")
    return results[-1]


@cache
def _function(variant: Variant) -> Any:
    cuda, binary = _cuda(), _compiling[variant].result() if variant in _compiling else compiler.cubin(variant)
    module = _checked(cuda.cuModuleLoadData(binary), variant)
    function = _checked(cuda.cuModuleGetFunction(module, variant.symbol.encode()), variant)
    limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(cuda.cuFuncSetAttribute(function, limit, SHARED_BYTES), variant)
    return function


def _config(grid: int, threads: int, shared_bytes: int) -> Any:
    cuda = _cuda()
    config, overlap = cuda.CUlaunchConfig(), cuda.CUlaunchAttribute()
    overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.blockDimX, config.sharedMemBytes = grid, threads, shared_bytes
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.attrs, config.numAttrs = [overlap], 1
    return config
