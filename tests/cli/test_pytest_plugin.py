"""A failed check that no code reads fails the test, wherever the check ran."""

import os
import re
import subprocess
import sys

import pytest

HEADER = """
import pickle
import gymnasium as gym, pytest
from gym_minegrid import exact
from gym_minegrid.testing import CheckResult, check_advantages, check_policy_loss

def check_loss():
    return check_policy_loss(lambda ratio, advantages, clip_range: -(ratio * advantages).mean())

def check_gae():
    return check_advantages(lambda rewards, values, next_values, gamma, lam: rewards)

def check_estimator():
    return exact.check_gradient(gym.make("Corridor7-v0"), lambda _, p: p * 0 + 1, batches=100)
"""
# Each test's name starts with its expected status.
TEST_SOURCE = """
def test_failed_loss(): check_loss()
def test_failed_gae(): print(check_gae())
def test_failed_gradient(): check_estimator()
def test_failed_gradient_variance(): assert check_estimator().variance < 1
def test_failed_inconclusive(): assert not CheckResult(advice="train for longer").faults
def test_failed_assertion(): assert check_gae()
def test_passed_verdict(): assert check_estimator().verdict == "biased"
def test_passed_expected_fault(): assert check_loss().faults[0].kind == "clipping"
def test_passed_unread_pass(): CheckResult()

def test_failed_first_of_many():
    results = [CheckResult(advice="train for longer") for _ in range(500)]
    assert not any(results[1:])

def test_failed_unpickled():
    data = pickle.dumps(result := check_loss())
    assert not result
    pickle.loads(data)

@pytest.fixture
def result(): return check_gae()
def test_failed_fixture(result): pass
def test_passed_fixture(result): assert not result

@pytest.fixture
def discarded(): check_loss()
def test_failed_discarded_in_fixture(discarded): pass

@pytest.fixture
def finalizer():
    yield
    check_loss()
def test_error_in_teardown(finalizer): pass

@pytest.fixture(scope="class")
def shared(): return check_loss()
class TestRead:
    def test_passed_before_it_is_read(self, shared): pass
    def test_passed_shared(self, shared): assert not shared
class TestUnread:
    def test_error_shared(self, shared): pass

def test_passed_after_errors(): pass
"""
MODULE_LEVEL_TESTS = """
check_loss()
def test_error_at_import(): pass
"""


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    (directory / "test_functions.py").write_text(HEADER + TEST_SOURCE)
    (directory / "test_module_level.py").write_text(HEADER + MODULE_LEVEL_TESTS)
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-rA", "-p", "minegrid_cli.pytest_plugin"],
        cwd=directory,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    ).stdout


def test_each_test_has_its_expected_status(output):
    matches = re.findall(r"^(PASSED|FAILED|ERROR) \S+::(test_\w+)", output, re.M)
    statuses = {name: status.lower() for status, name in matches}
    names = re.findall(r"def (test_\w+)", TEST_SOURCE + MODULE_LEVEL_TESTS)
    assert statuses == {name: name.split("_")[1] for name in names}
    assert "3 errors" in output, "a result must be reported only once"


@pytest.mark.parametrize(
    "text", ["FAULT (clipping): the ratio is never clipped", "Usual fix:", "Worst entry:"]
)
def test_a_failure_shows_the_full_report(output, text):
    assert text in output
