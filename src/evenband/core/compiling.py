"""Compilation of numeric kernels with numba."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

from numba import njit
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])


class _FaultTolerantCache(FunctionCache):
    """A disk cache that treats an unreadable entry as a miss, and ignores a failed write."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # Unpickling corrupt bytes can raise any exception type.
            try:
                self.flush()
            except OSError:
                # Saving would read the corrupt index again.
                self.disable()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


def kernel(function: Function, **options: Any) -> Function:
    """Compile `function` at its first call, to code that releases the GIL.

    The code is cached on disk, and compiled again if the cache is corrupt. Without a writable
    cache directory, as in a read-only container, each process compiles it.
    """
    dispatcher = njit(nogil=True, **options)(function)
    # This replaces `cache=True`. numba raises RuntimeError if it finds no cache directory.
    with suppress(RuntimeError):
        dispatcher._cache = _FaultTolerantCache(function)
    return cast(Function, dispatcher)


def fast_kernel(function: Function) -> Function:
    """Compile a `kernel` whose sums may be reordered and fused. NaN and infinity propagate."""
    return kernel(function, error_model="numpy", fastmath={"contract", "reassoc", "nsz"})
