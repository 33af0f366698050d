"""Time `exact.solve` against QuantEcon's `DiscreteDP`, from arrays to values, with no horizon.

    python benchmarks/speed/quantecon_peer.py [--sizes 1000 10000] [--kinds chain] [--gammas 0.99]

Our time includes `gym.make`, and the peer's includes its constructor, with numba already warm. Both
must be within RELATIVE_ERROR of the largest value. The peer's time is that of its fastest method.

A method is stopped once it is slower than the peer's best, or at a timeout: `--timeout`, kept
between 1 and 100 times our time. If all three are stopped, the case counts as if one had finished
at the timeout, which understates the ratio; it is printed with ≥.
Needs `quantecon`, and a system with `fork`.
"""

import argparse
import multiprocessing
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from math import isqrt
from statistics import geometric_mean
from time import perf_counter
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from quantecon.markov import DiscreteDP
from scipy.sparse import csr_array
from timing import format_number, print_environment, print_table

from gym_minegrid import exact

RELATIVE_ERROR = 1e-9
METHODS = "modified_policy_iteration", "policy_iteration", "value_iteration"
REPEAT_SECONDS = 0.1  # minimum total duration of repeated calls; the fastest call is reported
SHORT_CASE_SECONDS = 0.01


class MDPArrays(NamedTuple):
    transitions: csr_array  # [state * actions + action, next state]
    rewards: np.ndarray  # [state, action]
    terminal: tuple[int, ...] = ()  # absorbing states with no reward


def build_transitions(successors: np.ndarray, probabilities: np.ndarray | list[float]) -> csr_array:
    """`successors` is [state, action, outcome], and `probabilities` broadcasts to it."""
    state_count, action_count, outcome_count = successors.shape
    row_offsets = np.arange(0, successors.size + 1, outcome_count, np.int32)
    transition_probabilities = np.broadcast_to(probabilities, successors.shape).flatten()
    shape = state_count * action_count, state_count
    transitions = csr_array(
        (transition_probabilities, successors.ravel().astype(np.int32), row_offsets), shape
    )
    transitions.sum_duplicates()
    return transitions


def build_random(size: int, rng: np.random.Generator) -> MDPArrays:
    """Four actions, each with three uniformly drawn successors."""
    successors = rng.integers(size, size=(size, 4, 3))
    probabilities = rng.dirichlet([1, 1, 1], (size, 4))
    return MDPArrays(build_transitions(successors, probabilities), rng.random((size, 4)))


def build_chain(size: int, _: np.random.Generator) -> MDPArrays:
    """Left and right, reversed one time in ten, with a small and a large reward at the ends."""
    successors = (np.arange(size)[:, None, None] + [[-1, 1], [1, -1]]).clip(0, size - 1)
    rewards = np.zeros((size, 2))
    rewards[0], rewards[-1] = 0.1, 1
    return MDPArrays(build_transitions(successors, [0.9, 0.1]), rewards)


def build_grid(size: int, _: np.random.Generator) -> MDPArrays:
    """A square with a cost of 1 a step until the last cell. One step in five slips sideways."""
    side_length = isqrt(size)
    row, column = np.divmod(np.arange(side_length**2)[:, None, None], side_length)
    direction = (np.arange(4)[:, None] + [0, 1, -1]) % 4
    row = (row + np.array([-1, 0, 1, 0])[direction]).clip(0, side_length - 1)
    column = (column + np.array([0, 1, 0, -1])[direction]).clip(0, side_length - 1)
    successors, rewards, goal_state = (
        row * side_length + column,
        np.full((side_length**2, 4), -1.0),
        side_length**2 - 1,
    )
    successors[goal_state], rewards[goal_state] = goal_state, 0
    return MDPArrays(build_transitions(successors, [0.8, 0.1, 0.1]), rewards, (goal_state,))


def build_inventory(size: int, _: np.random.Generator) -> MDPArrays:
    """Orders of 0 to 6 units, demand of 0 to 2, lost sales, and fixed, unit and holding costs."""
    order_quantities, demand, probabilities = np.arange(0, 8, 2), np.arange(3), [0.25, 0.5, 0.25]
    inventory = np.minimum(np.arange(size)[:, None] + order_quantities, size - 1)
    sales = np.minimum(inventory[..., None], demand)
    rewards = (
        8 * sales @ probabilities
        - 2 * order_quantities
        - 4 * (order_quantities > 0)
        - 0.1 * inventory
    )
    return MDPArrays(build_transitions(inventory[..., None] - sales, probabilities), rewards)


BUILDERS = {
    "random": build_random,
    "chain": build_chain,
    "grid": build_grid,
    "inventory": build_inventory,
}


def solve_with_exact(arrays: MDPArrays, gamma: float) -> np.ndarray:
    env = gym.make("FiniteMDP-v0", **arrays._asdict(), gamma=gamma)
    solution = exact.solve(env)
    assert solution.error_bound <= RELATIVE_ERROR * abs(solution.values).max()
    return solution.values


def solve_with_quantecon(
    arrays: MDPArrays, gamma: float, method: str, max_error: float
) -> np.ndarray:
    states, actions = np.divmod(np.arange(arrays.rewards.size), arrays.rewards.shape[1])
    problem = DiscreteDP(arrays.rewards.ravel(), arrays.transitions, gamma, states, actions)
    # QuantEcon's values are within epsilon / 2 of the optimum.
    return problem.solve(method, epsilon=2 * max_error, max_iter=10**9).v


def measure_call(
    solve: Callable[[], np.ndarray], timeout: float | None = None
) -> tuple[float, np.ndarray] | None:
    """The shortest time and the result, from a forked process; None if it exceeds `timeout`."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run_repeats() -> None:
        durations: list[float] = []
        while sum(durations) < REPEAT_SECONDS:
            start_time = perf_counter()
            values = solve()
            durations.append(perf_counter() - start_time)
        sender.send((min(durations), values))

    process = context.Process(target=run_repeats)
    process.start()
    sender.close()
    try:
        # Add 1.5 * REPEAT_SECONDS for the repeats, so that only a call longer than
        # `timeout` is terminated.
        is_done = receiver.poll(None if timeout is None else timeout + 1.5 * REPEAT_SECONDS)
        return receiver.recv() if is_done else None
    finally:
        process.kill()
        process.join()


def measure_case(
    arrays: MDPArrays, gamma: float, timeout: float
) -> tuple[float, float, str | None]:
    """Return both solvers' seconds, and QuantEcon's fastest method (None if all timed out)."""
    measurement = measure_call(partial(solve_with_exact, arrays, gamma))
    assert measurement is not None
    own_seconds, values = measurement
    max_error = RELATIVE_ERROR * abs(values).max()
    peer_seconds, fastest_method = max(own_seconds, min(100 * own_seconds, timeout)), None
    for method in METHODS:
        measurement = measure_call(
            partial(solve_with_quantecon, arrays, gamma, method, max_error), peer_seconds
        )
        if measurement is not None:
            np.testing.assert_allclose(measurement[1], values, rtol=0, atol=2 * max_error)
            if measurement[0] < peer_seconds:
                peer_seconds, fastest_method = measurement[0], method
    return own_seconds, peer_seconds, fastest_method


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sizes", nargs="+", type=int, default=[10**3, 10**4, 10**5, 10**6])
    parser.add_argument("--kinds", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    parser.add_argument("--gammas", nargs="+", type=float, default=[0.9, 0.99, 0.999])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=3.0, help="seconds for each peer method")
    options = parser.parse_args()
    # Import every module and compile QuantEcon before any fork.
    for build_arrays in BUILDERS.values():
        arrays = build_arrays(400, np.random.default_rng(0))
        solve_with_exact(arrays, 0.9)
        for method in METHODS:
            solve_with_quantecon(arrays, 0.9, method, 1e-3)
    ratios: dict[str, float] = {}
    long_cases: list[str] = []

    def measure_rows() -> Iterator[list[str | float]]:
        for kind, size in product(options.kinds, options.sizes):
            arrays = BUILDERS[kind](size, np.random.default_rng(options.seed))
            for gamma in options.gammas:
                own_seconds, peer_seconds, method = measure_case(arrays, gamma, options.timeout)
                case_label = f"{kind}, {len(arrays.rewards):,} states, γ = {gamma}"
                ratios[case_label] = peer_seconds / own_seconds
                if max(own_seconds, peer_seconds) > SHORT_CASE_SECONDS:
                    long_cases.append(case_label)
                ratio_text = f"{'' if method else '≥ '}{format_number(ratios[case_label])}×"
                yield [case_label, own_seconds, peer_seconds, method or "timeout", ratio_text]

    print_environment("numpy", "scipy", "quantecon", "numba")
    print_table(["MDP", "Ours, s", "Peer, s", "Peer's method", "Ratio"], measure_rows())
    print(f"Geometric mean: {format_number(geometric_mean(ratios.values()))}×")
    if long_cases:
        worst_case = min(long_cases, key=ratios.__getitem__)
        worst_ratio = format_number(ratios[worst_case])
        print(f"Worst case over {SHORT_CASE_SECONDS} s: {worst_ratio}× ({worst_case})")


if __name__ == "__main__":
    main()
