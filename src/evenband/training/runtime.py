"""Process-wide settings that are changed during training and then restored."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Lock, RLock

from threadpoolctl import ThreadpoolController

from evenband.errors import EvenbandError

_generator_lock = RLock()


class _SharedBlasLimit:
    """A reference-counted limit of one BLAS thread. The limit is global to the process."""

    def __init__(self) -> None:
        self._lock, self._limits = Lock(), ExitStack()
        self._reference_count, self._is_set = 0, False

    @contextmanager
    def acquire(self, pools: ThreadpoolController) -> Iterator[None]:
        with self._lock:
            self._reference_count += 1
            if any(pool["num_threads"] > 1 for pool in pools.info()):
                _run_in_new_thread(lambda: self._limits.enter_context(pools.limit(limits=1)))
                self._is_set = True
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if self._is_set and not self._reference_count:
                    _run_in_new_thread(self._limits.close)
                    self._is_set = False


def _run_in_new_thread(function: Callable[[], object]) -> None:
    """Run in a short-lived thread: threadpoolctl ignores others while a limit's setter lives."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function).result()


_blas_limit = _SharedBlasLimit()


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Limit BLAS and OpenMP to one thread. The context manager is thread-safe."""
    pools = ThreadpoolController()
    with _blas_limit.acquire(pools.select(user_api="blas")), pools.limit(limits=1):
        yield


def require_device(device: str) -> None:
    """Raise if torch cannot allocate a tensor on `device`."""
    if str(device) == "cpu":
        return
    import torch

    try:
        torch.ones(1, device=device).cpu()
    except (AssertionError, RuntimeError, ImportError, TypeError) as error:
        reason = str(error).splitlines()[0].partition(". ")[0]
        raise EvenbandError(f"Cannot use device '{device}' ({reason}). Try device=cpu.") from error


@contextmanager
def configure_torch_runtime(device: str) -> Iterator[None]:
    """Enable gradients, flush denormal numbers to zero, and use one thread.

    The operations are too small to benefit from threads. Weight decay makes a dead unit's weights
    denormal, which is slow on many CPUs.
    """
    import torch

    require_device(device)
    # torch sets a new thread's OpenMP limit at first use, which would undo `limit_to_one_thread`.
    torch.get_num_threads()
    was_flushing = (torch.tensor(1e-30, dtype=torch.float32) * 1e-10).item() == 0
    with limit_to_one_thread(), torch.inference_mode(False), torch.enable_grad():
        torch.set_flush_denormal(True)
        try:
            yield
        finally:
            torch.set_flush_denormal(was_flushing)


@contextmanager
def isolate_torch_generator(device: str) -> Iterator[None]:
    """Lock torch's global generator, which layers draw from, and restore its state on exit."""
    import torch

    device_type = torch.device(device).type
    accelerators = [] if device_type == "cpu" else [torch.device(device)]
    with _generator_lock, torch.random.fork_rng(accelerators, device_type=device_type):
        yield
