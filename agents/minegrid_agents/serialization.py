"""Saved models: atomic writes, and the migrations of files from other formats and Pythons."""

import base64
import json
import re
import sys
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from stable_baselines3.common.save_util import open_path

from gym_minegrid.files import write_atomically

type PathOrFile = str | Path | BufferedIOBase

FORMAT_VERSION = 3  # format 1 lacks `_stream` and the later options, which keep their defaults
# Values of the options added in format 3 that reproduce the training of formats 1 and 2.
FORMAT_2_SETTINGS = {"novelty_coef": 0.0, "learning_rate_decay": 0.0, "embedding_scale": 0.0}
# cloudpickle's constructors for a function or class that it stores by value, with its bytecode.
_BY_VALUE = re.compile(rb"CodeType|_make_function|_make_skeleton_")


@dataclass(frozen=True)
class MissingSchedule:
    """Replaces a schedule that another Python version pickled. Calling it raises ValueError."""

    name: str
    python_version: str

    def __call__(self, progress_remaining: float) -> float:
        raise ValueError(
            f"the {self.name} schedule was pickled by Python {self.python_version}, whose bytecode "
            f"this version cannot run; set model.{self.name} to a number or a schedule"
        )


def write_file(path: PathOrFile, content: bytes, default_suffix: str = "") -> None:
    """Write to an open file, or replace a named file atomically, with SB3's suffix rule."""
    if isinstance(path, str | Path):
        write_atomically(Path(path if Path(path).suffix else f"{path}{default_suffix}"), content)
    else:
        path.write(content)


def replace_foreign_code(
    version: str,
    data: Mapping[str, Any],
    custom_objects: Mapping[str, Any],
    overrides: Mapping[str, Any],
) -> dict[str, Any]:
    """Extend `custom_objects` so that SB3 unpickles no bytecode of another Python version.

    :param version: the Python version that saved the model
    :param data: its attributes, from `read_metadata`
    :param custom_objects: the attributes that the caller of `load` already replaces
    :param overrides: the keyword arguments of `load`, which also replace attributes
    :return: `custom_objects`, with an entry for each attribute that holds such bytecode
    """
    replacements = dict(custom_objects)
    if version == "{}.{}".format(*sys.version_info):
        return replacements
    for name, serialized_value in data.items():
        if name in replacements or not (
            isinstance(serialized_value, dict) and ":serialized:" in serialized_value
        ):
            continue
        if not _BY_VALUE.search(base64.b64decode(serialized_value[":serialized:"])):
            continue
        if name in overrides:
            replacements[name] = overrides[name]
        elif name in ("learning_rate", "lr_schedule", "ent_coef"):
            replacements[name] = MissingSchedule(name, version)
        else:
            raise ValueError(
                f"the model's {name} holds a function or class pickled by Python {version}, whose "
                f"bytecode this version cannot run; pass custom_objects={{{name!r}: ...}} to load"
            )
    return replacements


def get_implicit_attributes(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a model was trained with, but that its format does not store."""
    return FORMAT_2_SETTINGS if data.get("format_version", FORMAT_VERSION) <= 2 else {}


def migrate_attributes(attributes: dict[str, Any]) -> None:
    """Upgrade a loaded model's attributes to FORMAT_VERSION, in place."""
    if attributes["format_version"] > FORMAT_VERSION:
        raise ValueError("this model was saved by a newer gym-minegrid; upgrade to load it")
    if attributes["format_version"] <= 2 and attributes["ent_schedule"] == "anneal-each-call":
        attributes["ent_schedule"] = "anneal"  # equivalent to "anneal" within one `learn` call
    attributes["format_version"] = FORMAT_VERSION
    attributes.pop("lr_schedule", None)  # format 1 stored a copy of `learning_rate`


def read_metadata(path: PathOrFile) -> tuple[str, dict[str, Any]]:
    """Return the Python minor version that wrote the archive, and its still pickled attributes."""
    file = open_path(path, "r", suffix="zip")
    try:
        with zipfile.ZipFile(file) as archive:
            member_names = archive.namelist()
            system_info = (
                archive.read("system_info.txt") if "system_info.txt" in member_names else b""
            )
            saved_attributes = json.loads(archive.read("data")) if "data" in member_names else {}
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is not a zip file") from error
    finally:
        if file is not path:
            file.close()
    version_match = re.search(rb"Python: (\d+\.\d+)", system_info)
    return version_match[1].decode() if version_match else "of an unknown version", saved_attributes
