"""A real Dask scheduler and worker, on the loopback address."""

import socket
import threading

import pytest
from distributed import LocalCluster

from minegrid_benchmarks import compare
from minegrid_benchmarks.execution.cluster import ClusterWorkers
from minegrid_benchmarks.q_learning import QLearning

pytestmark = pytest.mark.usefixtures("minegrid", "no_charts")


@pytest.fixture
def cluster():
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **options) as cluster:
        yield cluster


def test_cluster_matches_local_scores_for_a_class_with_no_file(cluster):
    class UserQLearning(QLearning):
        pass

    def compute_scores(**options):
        result = compare("FrozenLake-v1", UserQLearning, seeds=3, steps=999, quiet=True, **options)
        return [checkpoint["value"] for checkpoint in result.curves]

    scores = compute_scores(scheduler=cluster.scheduler_address, out="cluster")
    assert scores == compute_scores(out="local")
    assert len(set(scores)) > 1


def test_lost_scheduler_is_reported(cluster):
    cluster.scale(0)  # with no workers, the task remains pending
    workers = ClusterWorkers(cluster.scheduler_address)
    cluster.sync(cluster._correct_state)
    threading.Timer(0.2, cluster.close).start()
    with pytest.raises(OSError, match="lost the Dask scheduler"):
        list(workers.map("builtins:abs", [1]))
    workers.close()


def test_absent_scheduler_is_reported(minegrid, monkeypatch):
    monkeypatch.setattr("minegrid_benchmarks.execution.cluster.CONNECT_TIMEOUT", 0.1)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        result = minegrid(f"compare --scheduler tcp://127.0.0.1:{unused_socket.getsockname()[1]}")
    assert (result.exit_code, "cannot connect to" in result.stderr) == (1, True)
