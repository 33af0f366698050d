"""Atomic file writes: a crash or a full disk leaves the previous content intact."""

import errno
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

PARTIAL_SUFFIX = ".partial"  # suffix of the temporary file, which remains after SIGKILL
_MAX_STEM_LENGTH = 48  # characters; keeps the temporary name within 255 bytes


def write_atomically(path: str | os.PathLike[str], content: bytes | str) -> None:
    """Write a file so that it holds either all of `content` or its previous content.

    Symlinks are followed, permissions are kept and missing directories are created. With concurrent
    writers, the last rename takes effect. A device, a pipe, stdout or stderr is written directly.

    :param path: the file to write
    :param content: bytes, or text to encode as UTF-8
    :raises OSError: with a message that names `path`
    """
    content_bytes = content.encode() if isinstance(content, str) else content
    try:
        if (direct_target := _find_direct_target(Path(path))) is None:
            _replace_file(Path(path).resolve(), content_bytes)
        else:
            with open(direct_target, "wb", closefd=isinstance(direct_target, Path)) as file:
                file.write(content_bytes)
    except OSError as error:
        raise type(error)(f"cannot write {os.fspath(path)}: {error.strerror}") from error


def _find_direct_target(path: Path) -> Path | int | None:
    """Return the path or descriptor to write to if a rename must not replace `path`."""
    try:
        file_stat = path.stat()
    except FileNotFoundError:
        return None
    # Detect a path such as /dev/stdout that resolves to the file to which stdout or
    # stderr is redirected.
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(file_stat, os.fstat(descriptor)):
                return descriptor
    return None if stat.S_ISREG(file_stat.st_mode) else path


def _replace_file(target: Path, content_bytes: bytes) -> None:
    # An atomic rename would bypass the target's write permission.
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(
        f".{target.name[:_MAX_STEM_LENGTH]}.{uuid4().hex}{PARTIAL_SUFFIX}"
    )
    try:
        with temporary_path.open("xb") as file:
            # The target may not exist, and FAT volumes do not support file modes.
            with suppress(FileNotFoundError, PermissionError):
                shutil.copymode(target, temporary_path)
            file.write(content_bytes)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        with suppress(OSError):
            temporary_path.unlink()
