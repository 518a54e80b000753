"""Runs a Triton kernel on the CPU, through the private parts of Triton's interpreter."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

from jaxmm.compat.triton_compiler import LANGUAGE_LOCK


def interpret_triton(
    kernel: Any, grid: tuple[int, ...], arrays: Sequence[np.ndarray | None], **constants: Any
) -> None:
    """Run a `triton.jit` kernel on the CPU, over contiguous arrays that it may write to.

    Triton's own way needs PyTorch, and TRITON_INTERPRET set before its import, after which the
    process cannot compile.
    """
    from triton.runtime import interpreter

    class Executor(interpreter.GridExecutor):
        """Leaves out the copies of PyTorch tensors to the host and back."""

        def _init_args_hst(self, args: Any, kwargs: Any) -> Any:
            return args, kwargs

        def _restore_args_dev(self, *_: Any) -> None:
            pass

    def pointer(array: np.ndarray) -> Any:
        return SimpleNamespace(dtype=array.dtype, data_ptr=lambda: array.ctypes.data)

    pointers = [None if array is None else pointer(array) for array in arrays]
    # Lanes that are masked off still compute, on whatever they hold.
    with _interpreted_language(), _bounds_checked(arrays), np.errstate(all="ignore"):
        Executor(_rewritten(kernel.fn), kernel.arg_names, grid)(*pointers, **constants)


@cache
def _rewritten(function: FunctionType) -> Callable[..., Any]:
    from triton.runtime import interpreter

    return interpreter.InterpretedFunction(function).rewrite()


@contextmanager
def _interpreted_language() -> Iterator[None]:
    """Make every `triton.jit` function, `tl.sum` among them, run as Python for a while."""
    import triton
    import triton.language as tl
    from triton.runtime import interpreter

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        # The interpreter runs no PTX, so a function that has some names a plain twin.
        plain = getattr(function, "without_ptx", function)
        return _rewritten(plain.fn)(*args, **kwargs)

    with LANGUAGE_LOCK, ExitStack() as undo:
        # Triton patches the modules that a function's globals name, and never undoes that for a
        # nested call. So `tl.core`, which its library functions use, is patched here, once.
        scope = interpreter._patch_lang(SimpleNamespace(__globals__={"core": tl.core}))
        undo.callback(scope.restore)
        undo.enter_context(patch.object(triton.JITFunction, "__call__", call))
        # Triton 3.6 converts a loop bound with `int(array)`, which newer NumPy refuses.
        patch_tensor = interpreter._patch_lang_tensor

        def patch_tensor_index(tensor: Any, scope: Any) -> None:
            patch_tensor(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

        undo.enter_context(patch.object(interpreter, "_patch_lang_tensor", patch_tensor_index))
        # It would repeat all integer arithmetic in 64 bits, for assertions that it then drops.
        options = interpreter.InterpreterOptions(sanitize_overflow=False)
        undo.enter_context(patch.object(interpreter.interpreter_builder, "options", options))
        yield


@contextmanager
def _bounds_checked(arrays: Sequence[np.ndarray | None]) -> Iterator[None]:
    """The interpreter follows raw pointers, so a stray access would pass unseen or crash."""
    from triton.runtime.interpreter import interpreter_builder as builder

    spans = [(x.ctypes.data, x.ctypes.data + x.nbytes) for x in arrays if x is not None]
    edges = np.sort(np.array(spans, np.uint64), axis=None)  # a start, an end, a start, and so on

    def checked(name: str, mask_at: int) -> Any:
        access = getattr(builder, name)

        def check(*args: Any, **kwargs: Any) -> Any:
            used = args[0].data[args[mask_at].data.astype(bool)]
            if not np.all(np.searchsorted(edges, used, side="right") % 2):
                raise IndexError("A Triton kernel reached outside its arrays.")
            return access(*args, **kwargs)

        return patch.object(builder, name, check)

    with checked("create_masked_load", 1), checked("create_masked_store", 2):
        yield
