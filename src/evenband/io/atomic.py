"""Atomic, durable writes of files and directories, and the locks that serialise writers.

A directory is never renamed, because it may be a mount point. A writer stages the new files in a
subdirectory, commits them by renaming that subdirectory, and then moves each one up. A reader
looks in the committed subdirectory first, so it needs neither a lock nor write permission.
"""

import errno
import glob
import os
import shutil
import sys
import threading
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

if sys.platform == "win32":
    from filelock import FileLock
else:
    import fcntl

STAGING_DIRECTORY, COMMITTED_DIRECTORY = ".evenband.part", ".evenband.commit"

_Result = TypeVar("_Result")
# (thread identifier, directory) for each lock that this process holds.
_active_locks: set[tuple[int, Path]] = set()


def require_writable(path: Path) -> None:
    """Raise OSError unless `path` can be created or replaced. Call it before any long computation.

    A rename ignores the mode of the file that it replaces, so that mode is checked too.
    """
    path = Path(os.path.realpath(path))
    directory = (
        path if path.is_dir() else next(parent for parent in path.parents if parent.exists())
    )
    if not directory.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "Not a directory", str(directory))
    for entry in (directory, path):
        if entry.exists() and not (os.access(entry, os.W_OK) and entry.stat().st_mode & 0o222):
            raise PermissionError(errno.EACCES, "The path is write-protected", str(entry))
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise PermissionError(errno.EACCES, "The path is not a regular file", str(path))


@contextmanager
def replace_file(path: Path) -> Iterator[Path]:
    """Yield a temporary file that replaces `path`, with its mode, if the block succeeds."""
    require_writable(path)
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name[:50]}."
    temporary = path.with_name(f"{prefix}{uuid.uuid4().hex}.part")
    with _set_error_filename(path), ExitStack() as stack:
        stack.callback(temporary.unlink, missing_ok=True)
        if sys.platform != "win32":
            for stale in path.parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 32}.part"):
                _unlink_if_unlocked(stale)
            mode = 0o600 if path.exists() else 0o666
            stack.enter_context(_lock_path(temporary, lambda: temporary.touch(mode)))
        yield temporary
        _sync_file(temporary, permissions_from=path)
        try:
            temporary.replace(path)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            # A bind-mounted file can only be overwritten.
            shutil.copyfile(temporary, path)
        _sync_directory(path.parent)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` if necessary, and exclude other writers. The lock is reentrant."""
    directory = Path(os.path.realpath(directory))
    key = (threading.get_ident(), directory)
    with ExitStack() as stack:
        if key not in _active_locks:
            if sys.platform == "win32":
                directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(directory.with_name(f".{directory.name}.lock")))
            else:
                lock = _lock_path(directory, lambda: directory.mkdir(parents=True, exist_ok=True))
                stack.enter_context(lock)
            _active_locks.add(key)
            stack.callback(_active_locks.remove, key)
        yield


def write_directory(directory: Path, files: Mapping[str, bytes]) -> None:
    """Replace these files of `directory` in one transaction. Empty content deletes a file.

    Each file keeps its mode and owner. A new file takes those of an existing one.
    """
    staging = directory / STAGING_DIRECTORY
    with _set_error_filename(directory), lock_directory(directory):
        # A killed writer may have left a committed transaction, or an uncommitted one.
        _apply_commit(directory)
        shutil.rmtree(staging, ignore_errors=True)
        existing = [directory / name for name in files if (directory / name).exists()]
        try:
            staging.mkdir()
            _copy_permissions(directory, staging)
            for name, content in files.items():
                source = directory / name
                (staging / name).touch(0o600 if existing else 0o666)
                (staging / name).write_bytes(content)
                _sync_file(staging / name, source if source.exists() else [*existing, source][0])
            _sync_directory(staging)
            staging.replace(directory / COMMITTED_DIRECTORY)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        _sync_directory(directory)
        _apply_commit(directory)
        _sync_directory(directory.parent)


def read_directory(directory: Path, names: Collection[str]) -> dict[str, bytes]:
    """Return the contents of those `names` that exist, all from the same transaction."""

    def read_files(read: Callable[[Path], _Result]) -> dict[str, _Result]:
        results = {}
        for name in names:
            for parent in (directory / COMMITTED_DIRECTORY, directory):
                with suppress(FileNotFoundError, NotADirectoryError):
                    results[name] = read(parent / name)
                    break
        return results

    while True:
        versions = read_files(_get_file_version)
        contents = read_files(Path.read_bytes)
        if read_files(_get_file_version) == versions:
            return {name: content for name, content in contents.items() if content}


def _get_file_version(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size


def _apply_commit(directory: Path) -> None:
    """Move the committed files into `directory`. It can be repeated after an interruption."""
    committed = directory / COMMITTED_DIRECTORY
    if not committed.is_dir():
        return
    for path in sorted(committed.iterdir()):
        if path.stat().st_size:
            path.replace(directory / path.name)
        else:
            (directory / path.name).unlink(missing_ok=True)
            path.unlink()
    _sync_directory(directory)
    committed.rmdir()


@contextmanager
def _lock_path(path: Path, create: Callable[[], None]) -> Iterator[None]:
    """Hold `flock` on the file or directory itself, so that no lock file is left behind."""
    while True:
        create()
        with ExitStack() as stack:
            try:
                descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
                stack.callback(os.close, descriptor)
                # Some network file systems have no locks, and must remain writable.
                with suppress(OSError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                is_current = os.path.samestat(os.fstat(descriptor), path.stat())
            except FileNotFoundError:
                # The path was deleted while this process waited for the lock.
                continue
            if is_current:
                yield
                return


def _unlink_if_unlocked(path: Path) -> None:
    """Delete a temporary file whose writer no longer runs."""
    with suppress(OSError), path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()


def _sync_file(path: Path, permissions_from: Path) -> None:
    with path.open("r+b") as file:
        if permissions_from.exists():
            _copy_permissions(permissions_from, path)
        os.fsync(file.fileno())


def _copy_permissions(source: Path, destination: Path) -> None:
    # Only root can change the owner, and some file systems store no permissions.
    status = source.stat()
    if sys.platform != "win32":
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(destination, owner, group)
    with suppress(PermissionError):
        shutil.copymode(source, destination)


def _sync_directory(directory: Path) -> None:
    # Windows and some network file systems cannot sync a directory.
    with suppress(OSError), ExitStack() as stack:
        descriptor = os.open(directory, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        os.fsync(descriptor)


@contextmanager
def _set_error_filename(path: Path) -> Iterator[None]:
    """Name `path` in an OSError that names a temporary path, or none."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or ".part" in str(error.filename)):
            error.filename = str(path)
        raise
