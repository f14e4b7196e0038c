"""Progress reporting for long computations, through a context-local listener."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

Listener = Callable[[float], None]

_listener: ContextVar[Listener] = ContextVar("listener", default=lambda _: None)


def report(fraction: float) -> None:
    """Report that `fraction` of the current task is complete."""
    _listener.get()(fraction)


@contextmanager
def use_listener(listener: Listener) -> Iterator[None]:
    """Send the progress reports of the `with` block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def map_to_range(start: float, end: float) -> AbstractContextManager[None]:
    """Map the progress of the `with` block onto [`start`, `end`] of the current task."""
    outer_listener = _listener.get()
    return use_listener(lambda fraction: outer_listener(start + fraction * (end - start)))
