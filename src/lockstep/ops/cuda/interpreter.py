"""Repairs to Triton 3.6's interpreter, which runs the kernels in tests where there is no GPU."""

from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_FNUZ = "fp8e4b8"
_NARROW = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}


def _widened(operand: Any) -> Any:
    """A bfloat16 is held as its bits."""
    values = operand.data
    return (
        (values.astype(np.uint32) << 16).view(np.float32) if operand.dtype.scalar == tl.bfloat16 else values
    ).astype(np.float64)


@cache
def repair() -> None:
    patch_tensor = interpreter._patch_lang_tensor
    convert_float = interpreter._convert_float
    patch_core = interpreter._patch_lang_core

    def patch_types(language: Any, scope: Any) -> None:
        """It lacks AMD's e4m3fnuz."""
        patch_core(language, scope)
        to_ir = language.dtype.to_ir
        scope.set_attr(language.dtype, "to_ir", lambda self, ir: self if self.name == _FNUZ else to_ir(self, ir))

    def patch_index(tensor: Any, scope: Any) -> None:
        """Its scalars are one-element arrays, which NumPy 2.4 no longer converts to a loop bound."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def convert(values: Any, source: Any, target: Any, rounding: Any) -> Any:
        """Its narrowing casts do not round to nearest even."""
        if source.name == _FNUZ:
            return torch.tensor(values).view(torch.float8_e4m3fnuz).float().numpy()
        if source != tl.float32 or target.name not in _NARROW:
            return convert_float(values, source, target, rounding)
        dtype, bits = _NARROW[target.name]
        return torch.tensor(values).to(dtype).view(bits).numpy()

    def dot(builder: Any, a: Any, b: Any, acc: Any, *precision: object) -> Any:
        """NumPy's order of summation follows the shapes. A tensor core adds 16 products at a time under any tiling."""
        if acc.dtype.scalar == tl.int32:
            return interpreter.TensorHandle(acc.data + a.data.astype(np.int32) @ b.data.astype(np.int32), tl.int32)
        left = _widened(a)
        right = _widened(b)
        total = acc.data
        for k in range(0, len(right), 16):
            total = (total + left[:, k : k + 16] @ right[k : k + 16]).astype(np.float32)
        return interpreter.TensorHandle(total, tl.float32)

    def fma(builder: Any, x: Any, y: Any, z: Any) -> Any:
        """It rounds the product."""
        return interpreter.TensorHandle((_widened(x) * _widened(y) + z.data).astype(z.data.dtype), z.dtype.scalar)

    def call(function: Any, *args: object, **kwargs: object) -> object:
        """It patches the whole language again on each call of a device function, which takes most of its time."""
        if tl.core.is_builtin(tl.core.reshape) or tl.core.is_builtin(tl.reshape):
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*args, **kwargs)

    interpreter._patch_lang_tensor = patch_index
    interpreter._patch_lang_core = patch_types
    interpreter._convert_float = convert
    interpreter.InterpreterBuilder.create_dot = dot
    interpreter.InterpreterBuilder.create_fma = fma
    interpreter.InterpretedFunction.__call__ = call
