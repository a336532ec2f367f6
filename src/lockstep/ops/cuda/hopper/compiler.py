"""Compiling a kernel for one set of constants with NVRTC, which PyTorch's CUDA builds bring along."""

import hashlib
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.protocol.errors import EngineError

FOLDER = Path(__file__).parent
FOLDERS = (FOLDER, FOLDER.parent / "ampere")
HOPPER = "sm_90a"
MMA_WIDTHS = (8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 144, 192, 256)
# The compiler may not fuse a product into a sum, since it would choose differently in different variants.
_OPTIONS = (
    "--std=c++20",
    "--fmad=false",
    "--diag-suppress=177",
    "--ptxas-options=--verbose",
)


class Variant(NamedTuple):
    """A `.cu` file of those folders, and the constants that it expects."""

    name: str
    constants: tuple[tuple[str, int], ...]
    arch: str = HOPPER

    @property
    def symbol(self) -> str:
        """The entry point's name, which profiles show."""
        return f"{self.name}_kernel"

    @property
    def options(self) -> tuple[str, ...]:
        return *_OPTIONS, f"--gpu-architecture={self.arch}", f"-Dkernel={self.symbol}"

    @property
    def source(self) -> str:
        lines = [f"constexpr int {name} = {int(value)};" for name, value in self.constants]
        (path,) = (path for folder in FOLDERS for path in folder.glob(f"{self.name}.cu"))
        return "\n".join([*lines, "#line 1", path.read_text()])


def cubin(variant: Variant) -> bytes:
    """From the user's cache folder, if it was compiled before."""
    identity = repr((variant.source, _headers(), variant.options, nvrtc_version()))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lockstep" / "kernels"
    path = folder / f"{variant.name}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.cubin"
    with suppress(OSError):
        return path.read_bytes()
    binary, _ = build(variant)
    with suppress(OSError):  # Without a writable cache, every start compiles.
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(binary)
        Path(file.name).replace(path)
    return binary


def build(variant: Variant) -> tuple[bytes, str]:
    """The machine code, and the compiler's report."""
    nvrtc = _nvrtc()
    headers = _headers()
    names = [name.encode() for name in headers]
    texts = [text.encode() for text in headers.values()]
    _, program = nvrtc.nvrtcCreateProgram(variant.source.encode(), variant.name.encode(), len(names), texts, names)
    try:
        options = [option.encode() for option in variant.options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.rstrip(b"\0").decode()
        if status:
            raise EngineError(f"the GPU kernel {variant} does not compile: {report}")
        binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return bytes(binary), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def nvrtc_version() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise EngineError(
            f"the CUDA C++ kernels need cuda-bindings and NVRTC, which PyTorch's CUDA builds install: {error}"
        ) from error
    return nvrtc


@cache
def _headers() -> dict[str, str]:
    headers = {path.name: path.read_text() for folder in FOLDERS for path in sorted(folder.glob("*.cuh"))}
    return headers | {"mma.cuh": "".join(map(_mma_functions, MMA_WIDTHS))}


def _mma_functions(width: int) -> str:
    """The functions that ptx.cuh describes. Inline assembly must name each accumulator, so no template can do this."""
    count = width // 2
    slots = [f"%{index}" for index in range(count + 8)]
    results = ", ".join(slots[:count])
    outputs = ", ".join(f'"+f"(d[{index}])' for index in range(count))

    def function(head: str, a: str, shape: str, operands: str, inputs: str) -> str:
        operands = operands.format(*slots[count + 1 :])
        return (
            f"{head}(float (&d)[{count}], {a}, u64 b, bool accumulate) {{ asm volatile("
            f'"{{ .reg .pred p; setp.ne.b32 p, %{count}, 0; wgmma.mma_async.sync.aligned.m64n{width}{shape} '
            f'{{{results}}}, {operands}; }}" : {outputs} : "r"(int{{accumulate}}), {inputs}); }}\n'
        )

    return (
        function(
            "template <int A_TURNED = 0, int B_TURNED = 0> DEVICE void mma_bf16", "u64 a", "k16.f32.bf16.bf16",
            "{}, {}, p, 1, 1, {}, {}", '"l"(a), "l"(b), "n"(A_TURNED), "n"(B_TURNED)',
        )
        + function(
            "template <int B_TURNED = 0> DEVICE void mma_bf16", "const u32 (&a)[4]", "k16.f32.bf16.bf16",
            "{{{}, {}, {}, {}}}, {}, p, 1, 1, {}", '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(B_TURNED)',
        )
        + function("DEVICE void mma_fp8", "u64 a", "k32.f32.e4m3.e4m3", "{}, {}, p, 1, 1", '"l"(a), "l"(b)')
    )  # fmt: skip
