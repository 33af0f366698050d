"""The schema of a TOML file of algorithms and envs. An error names the file and the key."""

import json
import tomllib
import unicodedata
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    ValidationError,
    model_validator,
)

from gym_minegrid.validation import format_suggestion
from minegrid_benchmarks.jobs import Settings
from minegrid_benchmarks.storage.migrations import migrate_settings

VERSION = 1
MAX_STEPS = 10**10
ALGORITHM_KEYS = ("class", "base", "env", "search")
ORIGIN_KEYS = ("tuned", "from")  # written by `tune`, to record the source of settings

Name = Annotated[str, Field(max_length=250, pattern=r"^\PC*[^\pC\s]\PC*$")]  # printable, not blank


class _Table(BaseModel):
    # Settings are stored as JSON, which has no NaN, infinity or dates.
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class _OpenTable(_Table, extra="allow"):
    __pydantic_extra__: dict[str, JsonValue]

    @property
    def settings(self) -> Settings:
        return self.__pydantic_extra__


class SearchRange(_Table):
    """An interval to search; of integers if both bounds are integers."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low > self.high or (self.log and self.low <= 0):
            raise ValueError("low must be at most high, and above 0 on a log scale")
        return self


Dimension = Annotated[
    Annotated[SearchRange, Tag("[range]")]
    | Annotated[list[str | bool | int | float], Field(min_length=1), Tag("[list]")],
    Discriminator(lambda value: "[range]" if isinstance(value, dict) else "[list]"),
]
SearchSpace = dict[str, Dimension]


class AlgorithmTable(_OpenTable):
    cls: str | None = Field(None, alias="class")
    base: str | None = None
    env: dict[Name, dict[str, JsonValue]] = {}
    search: SearchSpace = {}


class EnvTable(_OpenTable):
    id: str | None = None  # a Gymnasium id, or the path of a map or MDP file
    steps: int | None = Field(None, ge=1, le=MAX_STEPS)


class Config(_Table):
    version: Literal[1] = 1
    algo: dict[Name, AlgorithmTable] = {}
    env: dict[Name, EnvTable] = {}
    _path: Path

    @property
    def path(self) -> Path:
        return self._path


def read_config(path: Path) -> Config:
    try:
        config_table = tomllib.loads(path.read_text(json.detect_encoding(path.read_bytes())))
    except UnicodeError:
        raise ValueError(f"{path}: it is not Unicode text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        # Report non-ASCII homoglyphs, such as no-break spaces and curly quotes, at `error.pos`.
        character = error.doc[error.pos : error.pos + 1]
        name = "" if character.isascii() else unicodedata.name(character, ascii(character))
        hint = name and f"; replace the {name} there with an ASCII character"
        raise ValueError(f"{path}: {error}{hint}") from None
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
    return parse_config(path, migrate_settings(config_table))


def parse_config(path: Path, config_table: Settings) -> Config:
    try:
        config = Config.model_validate(config_table)
    except ValidationError as error:
        # A misspelt key also causes a "missing" error, so prefer the unknown-key error.
        first_error = min(
            error.errors(), key=lambda error_details: error_details["type"] == "missing"
        )
        keys = [str(key) for key in first_error["loc"] if not str(key).startswith("[")]
        error_message = (
            f"cannot be {first_error['input']!r:.60}: {first_error['msg'].removeprefix('Input ')}"
        )
        if first_error["type"] == "extra_forbidden":
            valid_keys = (Config if len(keys) == 1 else SearchRange).model_fields
            error_message = f"is not a valid key{format_suggestion(keys[-1], valid_keys)}"
        elif first_error["type"] == "missing":
            error_message = "is missing"
        # pydantic appends the union member's type name to the error location.
        elif keys[-1] in ("int", "float"):
            keys.pop()
        raise ValueError(f"{path}: {'.'.join(keys)} {error_message}") from None
    config._path = path
    return config


def parse_assignments(assignments: list[str]) -> Settings:
    """Parse `key=value` strings. A value that is not valid TOML is a string."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, separator, text = map(str.strip, assignment.partition("="))
        if not separator:
            raise ValueError(f"a setting is written key=value, not {assignment!r}")
        try:
            literal = text.lower() if text in ("True", "False") else text
            settings[key] = tomllib.loads(f"value = {literal}")["value"]
        except tomllib.TOMLDecodeError:
            settings[key] = text
    parse_config(Path("--set"), {"algo": {"NAME": settings}})
    return settings
