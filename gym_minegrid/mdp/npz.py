"""Loading an MDP's arrays from an `.npz` file."""

import os
from pathlib import Path
from typing import IO, Any

import numpy as np

from gym_minegrid.validation import format_suggestion, validate_array

MAX_FILE_BYTES = 2**30  # maximum decompressed size
REQUIRED_KEYS = "transitions", "rewards"
FILE_KEYS = (
    *REQUIRED_KEYS,
    *("start", "terminal", "gamma", "action_masks", "observations", "coords"),
    "max_episode_steps",
)


def load_mdp(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read an MDP from an `.npz` file. Nothing in it is unpickled.

    :param path: a file from `np.savez` or `np.savez_compressed`. Its keys are the arrays that
        `FiniteMDP-v0` takes, and optionally `max_episode_steps`
    :return: the keyword arguments for `gym.make("FiniteMDP-v0", ...)`
    :raises ValueError: if the file is corrupt, has an unknown key, or holds over 1 GiB
    """
    with Path(path).open("rb") as file:
        return read_arrays(file, os.fspath(path))


def read_arrays(file: IO[bytes], name: str) -> dict[str, Any]:
    """Like `load_mdp`, for an open file. Error messages refer to it as `name`."""
    try:
        archive: Any = np.lib.npyio.NpzFile(file, allow_pickle=False)
        _validate_archive(archive)
        return {key: _read_member(archive, key) for key in archive.files}
    except Exception as error:  # a corrupt archive raises many exception types
        raise ValueError(f"cannot read {name} as an MDP: {error}") from None


def _validate_archive(archive: Any) -> None:
    for key in archive.files:
        if key not in FILE_KEYS:
            suggestion = (
                format_suggestion(key, FILE_KEYS) or f"; the keys are {', '.join(FILE_KEYS)}"
            )
            raise ValueError(f"it has the unknown key {key!r}{suggestion}")
    if missing_keys := [key for key in REQUIRED_KEYS if key not in archive.files]:
        raise ValueError(f"it has no {missing_keys[0]!r}")
    if (
        decompressed_size := sum(member.file_size for member in archive.zip.infolist())
    ) > MAX_FILE_BYTES:
        raise ValueError(
            f"it holds {decompressed_size:,} bytes, and the limit is {MAX_FILE_BYTES:,}"
        )


def _read_member(archive: Any, key: str) -> Any:
    try:
        array = validate_array(key, archive[key])
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise ValueError(
            f"{key!r} is a pickled object, such as None or a SciPy matrix, and only numeric arrays "
            "are read; store a sparse MDP with `coords`"
        ) from None
    if key == "max_episode_steps" and not (
        array.ndim == 0 and array.dtype.kind in "iu" and (array > 0 or array == -1)
    ):
        raise ValueError(f"max_episode_steps must be a positive integer or -1, not {array}")
    return array if array.ndim else array.item()
