"""Process start-up for the commands and the workers. The library does not use it."""

import atexit
import gc
from pathlib import Path


def configure_garbage_collection() -> None:
    """Raise the collection threshold. A full scan of torch's million objects takes a second."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def get_default_conf_directory() -> Path:
    """Return the wheel's copy of `conf/`, or in a checkout `conf/` itself."""
    package = Path(__file__).parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parents[1] / "conf"
