"""Fails a test when a `gym_minegrid` check did not pass and no code read its outcome.

A result belongs to the pytest node that created it: the test, a fixture's scope or the module
being imported. It must be read before that node is torn down. pytest loads this plugin in every
project, so it imports nothing from `gym_minegrid`.
"""

import sys
from collections.abc import Generator
from typing import Any

import pytest

RESULT_MODULE = "gym_minegrid.testing.result"
RESULTS_KEY = pytest.StashKey[list[Any]]()

type HookWrapper = Generator[None, Any, Any]


def _claim_results(node: Any) -> list[Any]:
    """Assign the pending failed results to `node`, and return all results that it owns."""
    results: list[Any] = node.stash.setdefault(RESULTS_KEY, [])
    pending_results = getattr(sys.modules.get(RESULT_MODULE), "failed_results", [])
    results += pending_results
    pending_results.clear()
    return results


def _fail_on_unread_results(results: list[Any]) -> None:
    if unread_results := [result for result in results if result.overlooked]:
        for result in unread_results:
            result.overlooked = False  # report each result once
        summaries = ", ".join(map(repr, unread_results))
        message = f"a check did not pass, and the test never asserted on it: {summaries}"
        pytest.fail(message, pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> HookWrapper:
    try:
        return (yield)
    finally:
        _claim_results(collector)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(request: pytest.FixtureRequest) -> HookWrapper:
    try:
        return (yield)
    finally:
        _claim_results(request.node)


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Runs after the test's body, and only if that raised nothing."""
    _fail_on_unread_results(_claim_results(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item, nextitem: pytest.Item | None) -> HookWrapper:
    yield
    _claim_results(item)
    active_nodes = nextitem.listchain() if nextitem else []
    finished_nodes = [node for node in item.listchain() if node not in active_nodes]
    _fail_on_unread_results([result for node in finished_nodes for result in _claim_results(node)])
    item.stash[RESULTS_KEY].clear()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """Attach the full reports to a failed test, since pytest truncates an assertion's values."""
    if call.excinfo:
        for node in reversed(item.listchain()):
            for result in _claim_results(node):
                item.add_report_section(call.when, "minegrid check", str(result))
                if node is item:
                    result.overlooked = False  # the test already failed or was skipped
