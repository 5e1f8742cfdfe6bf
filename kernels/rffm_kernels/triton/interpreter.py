"""Makes Triton's interpreter compute as a GPU does.

As shipped, it truncates casts to bf16, does bf16 arithmetic on the raw bits, and in 3.6 fails on loops with a run-time
bound. This patches private API, so tests/kernels/test_interpreter.py fails loudly where an upgrade moves it.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle


def _is_bf16(x: Any) -> bool:
    return x.dtype.scalar == tl.bfloat16


def _widen(x: Any) -> Any:
    return Handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if _is_bf16(x) else x


def _narrow(values: Any) -> Any:
    values = np.asarray(values, np.float32)
    bits = values.view(np.uint32).astype(np.uint64)
    bits = bits + 0x7FFF + ((bits >> 16) & 1)  # to nearest, ties to even
    return Handle(np.where(np.isnan(values), 0x7FFF, bits >> 16).astype(np.uint16), tl.bfloat16)


def fix_arithmetic() -> None:
    cast, dot, binary = Builder.cast_impl, Builder.create_dot, Builder.binary_op
    patch_tensor = interpreter._patch_lang_tensor

    def cast_impl(self: Any, x: Any, to: Any) -> Any:
        return _narrow(_widen(x).data) if to.scalar == tl.bfloat16 else cast(self, _widen(x), to)

    def binary_op(self: Any, a: Any, b: Any, op: Any) -> Any:
        if _is_bf16(a):
            raise TypeError("widen bf16 to float32 before arithmetic")
        return binary(self, a, b, op)

    def patch_lang_tensor(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda t: int(t.handle.data.item()))

    Builder.cast_impl, Builder.binary_op = cast_impl, binary_op
    Builder.create_dot = lambda self, a, b, *rest: dot(self, _widen(a), _widen(b), *rest)
    Builder.get_bf16 = lambda self, value: _narrow([value])
    interpreter._patch_lang_tensor = patch_lang_tensor
    # On a GPU, infinities and NaN are values like any other.
    interpreter.GridExecutor.__call__ = np.errstate(all="ignore")(interpreter.GridExecutor.__call__)


def skip_repeated_work() -> None:
    """Patch the language once for each device function, not at every call, and drop checks that nothing reads."""
    patch_once, builder = functools.cache(interpreter._patch_lang), interpreter.interpreter_builder

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        patch_once(self.fn)
        return self.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # it asserts only when debugging
