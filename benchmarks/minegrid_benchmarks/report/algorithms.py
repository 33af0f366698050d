"""Each algorithm's one-line description and chart style."""

from typing import Any

from minegrid_benchmarks.analysis.summary import EnvResults
from minegrid_benchmarks.config.catalogue import LIBRARY_DEFAULTS_SUFFIX
from minegrid_benchmarks.runs import Run

# The report's theme colours, which the page replaces with CSS variables.
THEME = {"foreground": "#1b1f24", "background": "#ffffff", "grid": "#e3e7eb"}
# Name -> colour, marker and description. The first seven colours are Okabe and Ito's.
BUILTIN_ALGORITHMS = {
    "reinforce": ("#0072B2", "o", "Monte Carlo policy gradient, with a baseline and exploration."),
    "reinforce-textbook": ("#56B4E9", "s", "REINFORCE with no baseline or exploration; untuned."),
    "actor-critic": ("#E69F00", "^", "REINFORCE with returns that bootstrap from a critic."),
    "clipped": ("#009E73", "D", "REINFORCE with PPO's clipped objective and several epochs."),
    "a2c": ("#CC79A7", "v", "Stable-Baselines3's synchronous advantage actor-critic."),
    "ppo": ("#D55E00", "P", "Stable-Baselines3's proximal policy optimization."),
    "dqn": (THEME["foreground"], "X", "Stable-Baselines3's deep Q-network, with a replay buffer."),
    "trpo": ("#8A63D2", "*", "sb3-contrib's trust region policy optimization."),
    "q-learning": ("#999933", "<", "Tabular Q-learning with ε-greedy exploration."),
    "maskable-ppo": ("#9C6B30", "h", "sb3-contrib's PPO, which samples only feasible actions."),
}
_CUSTOM_STYLES = [("#D81B60", ">"), ("#22A7A7", "p"), ("#808080", "d")]

type LineStyles = dict[str, dict[str, Any]]


def describe_algorithm(run: Run) -> str:
    algorithm, base_name = run.job.algorithm, run.algo.removesuffix(LIBRARY_DEFAULTS_SUFFIX)
    if base_name != run.algo:
        return f"The class of {base_name} with its default settings and one env."
    if run.description:
        return run.description
    if base_name in BUILTIN_ALGORITHMS:
        return BUILTIN_ALGORITHMS[base_name][2]
    return f"A variant of {algorithm.base}." if algorithm.base else f"The class {algorithm.cls}."


def assign_styles(envs: list[EnvResults]) -> LineStyles:
    """Built-in algorithms have fixed styles. A `-default` variant is dashed, with open markers."""
    names = [algorithm.name for env in envs for algorithm in env.algorithms]
    base_names = {name: name.removesuffix(LIBRARY_DEFAULTS_SUFFIX) for name in names}
    palette = {name: algorithm_style[:2] for name, algorithm_style in BUILTIN_ALGORITHMS.items()}
    unused_styles = _CUSTOM_STYLES + [
        palette[name] for name in palette if name not in base_names.values()
    ]
    for index, base_name in enumerate(sorted(set(base_names.values()) - set(palette))):
        palette[base_name] = unused_styles[index % len(unused_styles)]
    return {
        name: {
            "color": palette[base_name][0],
            "marker": palette[base_name][1],
            "markerfacecolor": palette[base_name][0] if base_name == name else THEME["background"],
            "linestyle": "-" if base_name == name else "--",
            "markersize": 4,
            "linewidth": 1.3,
        }
        for name, base_name in base_names.items()
    }
