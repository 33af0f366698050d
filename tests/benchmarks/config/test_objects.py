"""A token changes whenever the behaviour of the user's object can change."""

import importlib
import inspect
import pickle
import sys

import pytest

from minegrid_benchmarks.config.catalogue import Catalogue
from minegrid_benchmarks.config.objects import encode_value

CELL_SOURCE = """
import functools
import numpy as np
lazy import colorsys
UNUSED = 1
RATES = np.ones(3), __import__('torch').ones(2)
@functools.cache
def get_scale(): return 7 * colorsys.ONE_THIRD
def helper(x): return x + 1 if x in {'a', 'b'} else helper(x)
class Base:
    size: int = 1
class Mine(Base):
    @property
    def rate(self, by=3): return [helper(RATES) * by for _ in Mine.__mro__]
    def scale(self): return get_scale()
"""


def execute_cell(source, number=0):
    namespace = {"__name__": "__main__"}
    exec(compile(source, f"<cell {number}>", "exec"), namespace)
    return namespace["Mine"]


@pytest.mark.parametrize(
    ("old_text", "new_text", "is_same"),
    [
        ("class Mine", "\n\n# moved down\nclass Mine", True),
        ("UNUSED = 1", "UNUSED = 2", True),
        ("np.ones(3)", "np.ones(4)", False),
        (".ones(2)", ".zeros(2)", False),
        ("x + 1", "x + 2", False),
        ("x + 1", "x - 1", False),
        ("int = 1", "int = 2", False),
        ("by=3", "by=4", False),
        ("{'a', 'b'}", "{'a', 'c'}", False),
        ("7 *", "8 *", False),
    ],
)
def test_token_depends_on_the_code_and_values_in_use(old_text, new_text, is_same):
    original_class, edited_class = (
        execute_cell(CELL_SOURCE),
        execute_cell(CELL_SOURCE.replace(old_text, new_text), 1),
    )
    assert (encode_value(original_class, {}) == encode_value(edited_class, {})) == is_same


def test_token_is_unchanged_by_introspection_and_calls():
    cls = execute_cell(CELL_SOURCE)
    token = encode_value(cls, pickles := {})
    inspect.get_annotations(cls.__base__)
    assert cls().scale() == pytest.approx(7 / 3)
    assert encode_value(cls, {}) == token
    assert pickle.loads(pickles[token])().scale() == pytest.approx(7 / 3)


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("user_config.py", "import user_config\ndef Mine(_): return user_config.RATE"),
        ("user_config.py", "def Mine(_): import user_config; return user_config.RATE"),
        ("user_config/__init__.py", "import user_config\ndef Mine(_): return user_config.RATE"),
    ],
)
def test_token_depends_on_the_users_modules(tmp_path, monkeypatch, file, source):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    monkeypatch.syspath_prepend(tmp_path)
    tokens = []
    for rate in (0, 0, 0.003):
        (tmp_path / file).write_text(f"RATE = {rate}")
        importlib.invalidate_caches()
        tokens.append(encode_value(execute_cell(source), {}))
        sys.modules.pop("user_config", None)
    assert tokens[0] == tokens[1] != tokens[2]


@pytest.mark.parametrize(
    ("name", "digest"), [("FrozenLake-v1", "865c3cfbadca"), ("Taxi-v4", "f5cd6fce3f77")]
)
def test_library_env_has_the_digest_that_format_2_stored(name, digest):
    assert Catalogue().get_env(name).digest == digest
