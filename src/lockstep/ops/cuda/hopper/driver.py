"""Loading and launching the compiled kernels on PyTorch's current stream."""

import ctypes
import struct
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import compiler
from lockstep.ops.cuda.hopper.compiler import Variant
from lockstep.ops.cuda.launch import compilers
from lockstep.protocol.errors import EngineError

SHARED_BYTES = 227 * 1024  # The most that a block may have. Each resident block costs its SM 1 KB more.
SMALL_GRID = 264  # Two CUDA blocks for each SM.

_compiling: dict[Variant, Future[bytes]] = {}


class TensorMap(NamedTuple):
    """What ptx.cuh's is made from."""

    address: int
    sizes: tuple[int, int, int]  # Bytes in a row, rows, and groups.
    strides: tuple[int, int]  # Of rows and of groups, in bytes.
    box_rows: int

    @classmethod
    def of(cls, tensor: Tensor, box_rows: int) -> "TensorMap":
        """`tensor` is [rows, groups, width], and every row starts at a multiple of 16 bytes."""
        num_rows, num_groups, width = tensor.shape
        size = tensor.element_size()
        group_stride = tensor.stride(1) if num_groups > 1 else tensor.stride(0)
        strides = tensor.stride(0) * size, group_stride * size
        return cls(tensor.data_ptr(), (width * size, num_rows, num_groups), strides, box_rows)


def launch(
    name: str,
    grid: int,
    threads: int,
    shared_bytes: int,
    args: Sequence[Tensor | float | None],
    *maps: TensorMap,
    **constants: int,
) -> None:
    """Queue the kernel of the file `name`, which must call `await_inputs`. Its `Args` are `maps`, then `args`."""
    launch_variant(Variant(name, tuple(constants.items())), grid, threads, shared_bytes, args, *maps)


def launch_variant(
    variant: Variant,
    grid: int,
    threads: int,
    shared_bytes: int,
    args: Sequence[Tensor | float | None],
    *maps: TensorMap,
) -> None:
    """Only a variant for Hopper overlaps the kernel before it."""
    pool = compilers.get()
    if pool:
        if variant not in _compiling:
            _compiling[variant] = pool.submit(compiler.cubin, variant)
        return
    packed = _packed(args)
    if maps:  # They align the whole struct to 64 bytes.
        packed += bytes(-len(packed) % 64)
    run(variant, grid, threads, shared_bytes, maps, packed)


def _packed(args: Sequence[Tensor | float | None]) -> bytes:
    """As a C struct of floats, ints and pointers. None is a null pointer."""
    kinds = ""
    values: list[float] = []
    for arg in args:
        if isinstance(arg, float):
            kinds += "f"
            values.append(arg)
        elif isinstance(arg, int):
            kinds += "i"
            values.append(arg)
        else:
            kinds += "P"
            values.append(0 if arg is None else arg.data_ptr())
    return struct.pack(kinds + "0P", *values)


def run(variant: Variant, grid: int, threads: int, shared_bytes: int, maps: Sequence[TensorMap], packed: bytes) -> None:
    cuda = _cuda()
    config = _config(grid, threads, shared_bytes, overlaps=variant.arch == compiler.HOPPER)
    config.hStream = cuda.CUstream(_current_stream())
    buffer = ctypes.create_string_buffer(b"".join(map(_encoded, maps)) + packed)
    pointer = ctypes.c_void_p(ctypes.addressof(buffer))
    functions = _functions(variant)
    function = functions.for_small_grids if grid <= SMALL_GRID else functions.usual
    _checked(cuda.cuLaunchKernelEx(config, function, ctypes.addressof(pointer), 0), variant)


def _current_stream() -> int:
    """As Triton finds it, without the `Stream` object that `torch.cuda.current_stream` builds for each call."""
    return int(torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice()))


def num_loaded() -> int:
    return _functions.cache_info().currsize


@cache
def _cuda() -> Any:
    from cuda.bindings import driver

    return driver


def _checked(results: tuple[Any, ...], subject: Variant | TensorMap) -> Any:
    if results[0]:
        raise EngineError(f"the GPU's driver failed on {subject}: {results[0].name}")
    return results[-1]


@lru_cache(1024)
def _encoded(map: TensorMap) -> bytes:
    cuda = _cuda()
    results = cuda.cuTensorMapEncodeTiled(
        cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        3,
        map.address,
        [cuda.cuuint64_t(size) for size in map.sizes],
        [cuda.cuuint64_t(stride) for stride in map.strides],
        [cuda.cuuint32_t(size) for size in (128, map.box_rows, 1)],
        [cuda.cuuint32_t(1)] * 3,
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(_checked(results, map).getPtr(), 128)


class _Functions(NamedTuple):
    usual: Any
    for_small_grids: Any


@cache
def _functions(variant: Variant) -> _Functions:
    """An SM divides its memory between L1 and shared memory only while it is idle. A small grid takes the least L1, so
    that the next kernel finds room to start beside it. A large one needs L1 to keep its loads in flight.
    """
    binary = _compiling[variant].result() if variant in _compiling else compiler.cubin(variant)
    usual = _load(variant, binary)
    if variant.arch != compiler.HOPPER:
        return _Functions(usual, usual)
    cuda = _cuda()
    for_small_grids = _load(variant, binary)
    percent_shared = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
    _checked(cuda.cuFuncSetAttribute(for_small_grids, percent_shared, 100), variant)
    return _Functions(usual, for_small_grids)


def _load(variant: Variant, binary: bytes) -> Any:
    cuda = _cuda()
    module = _checked(cuda.cuModuleLoadData(binary), variant)
    function = _checked(cuda.cuModuleGetFunction(module, variant.symbol.encode()), variant)
    limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    most_bytes = SHARED_BYTES if variant.arch == compiler.HOPPER else card.PORTABLE_SHARED_BYTES
    _checked(cuda.cuFuncSetAttribute(function, limit, most_bytes), variant)
    return function


def _config(grid: int, threads: int, shared_bytes: int, *, overlaps: bool) -> Any:
    cuda = _cuda()
    config = cuda.CUlaunchConfig()
    overlap = cuda.CUlaunchAttribute()
    overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX = grid
    config.blockDimX = threads
    config.sharedMemBytes = shared_bytes
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    if overlaps:
        config.attrs = [overlap]
        config.numAttrs = 1
    return config
