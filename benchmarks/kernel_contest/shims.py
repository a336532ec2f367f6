"""Importing SGLang's and vLLM's kernels from unzipped wheels, without the servers around them.

Both pin another PyTorch and need dozens of packages that their kernels never call.
"""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

_UNUSED = "IPython fastapi meteorjson openai orjson pybase64 pydantic setproctitle sgl_kernel starlette zmq"


class _Placeholder(type):
    """A name from an absent module. It can be imported, subclassed and used in annotations, but not run on a tensor."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Placeholder(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if any(hasattr(value, "data_ptr") for value in (*args, *kwargs.values())):
            raise RuntimeError(f"{cls.__name__} is absent, but was called on a tensor")
        return args[0] if args and callable(args[0]) else cls


class _PlaceholderModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return getattr(_Placeholder(self.__name__, (), {}), name)


class _PlaceholderFinder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        unused = name.partition(".")[0] in _UNUSED.split()
        return ModuleSpec(name, self, is_package=True) if unused else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _PlaceholderModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def register_package(name: str, kind: type[ModuleType] = ModuleType, **contents: Any) -> None:
    """Register a package without running its `__init__`."""
    root, *rest = name.split(".")
    spec = find_spec(root)
    assert spec
    assert spec.submodule_search_locations
    module = kind(name)
    sys.modules[name] = module
    module.__spec__ = ModuleSpec(name, None, is_package=True)
    folder = str(Path(next(iter(spec.submodule_search_locations)), *rest))
    module.__path__ = module.__spec__.submodule_search_locations = [folder]
    vars(module).update(contents)


def sglang() -> SimpleNamespace:
    """Returns SGLang's switch for deterministic inference.

    Nothing timed is replaced, except that its own JIT sort and Triton sum stand in for sglang-kernel's binaries.
    """

    def align(*args: Any, **kwargs: Any) -> None:
        import_module("sglang.kernels.ops.moe.moe_align").moe_align_block_size(*args[:8])

    def add_up(*args: Any) -> None:
        import_module("sglang.kernels.ops.moe.fused_moe_triton_kernels").moe_sum_reduce_triton(*args)

    sys.meta_path.append(_PlaceholderFinder())
    register_package("sgl_kernel", _PlaceholderModule, moe_align_block_size=align, moe_sum_reduce=add_up)
    register_package("sglang")
    for name in ("layers.quantization", "layers.moe", "distributed", "distributed.device_communicators"):
        register_package(f"sglang.srt.{name}")
    register_package("sglang.srt.layers.moe.moe_runner", MoeRunnerConfig=object)
    register_package("sglang.srt.layers.deep_gemm_wrapper", ENABLE_JIT_DEEPGEMM=False)
    register_package("sglang.srt.layers.deep_gemm_wrapper.configurer", ENABLE_JIT_DEEPGEMM=False)
    register_package("sglang.srt.layers.dp_attention", _PlaceholderModule, is_allocation_symmetric=lambda: False)
    allocator = "sglang.srt.distributed.device_communicators.pynccl_allocator"
    register_package(allocator, use_symmetric_memory=lambda *args, **kwargs: nullcontext())
    import_module("sglang._logging_once").install_logging_once()

    switch = SimpleNamespace(enable_deterministic_inference=False)
    settings = SimpleNamespace(moe=SimpleNamespace(enable_fused_moe_sum_all_reduce=False), deterministic=switch)
    context = vars(import_module("sglang.srt.runtime_context"))
    context |= {"get_exec": lambda: settings, "get_parallel": lambda: SimpleNamespace(tp_group=None)}
    sort = import_module("sglang.srt.layers.moe.moe_runner.triton_utils").moe_align_block_size
    register_package("sglang.srt.layers.moe.fused_moe_triton", moe_align_block_size=sort)
    return switch
