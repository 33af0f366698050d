"""`minegrid solve`: the optimal value and policy of an env."""

import io
import math
from collections import deque
from collections.abc import Iterator
from itertools import batched, groupby
from pathlib import Path
from textwrap import fill, shorten
from typing import Annotated, Any

import typer
lazy import gymnasium as gym
lazy from PIL import Image

from minegrid_cli.errors import exit_with_error
lazy from gym_minegrid import exact
lazy from gym_minegrid.drawing import draw_policy
lazy from gym_minegrid.drawing.rollout import evaluate_by_cell
lazy from gym_minegrid.env import WorldEnv
lazy from gym_minegrid.env_model import read_env
lazy from gym_minegrid.env_resolver import resolve_env
lazy from gym_minegrid.files import write_atomically
lazy from gym_minegrid.maps.layout import format_layout
lazy from gym_minegrid.mdp.model import Floats
lazy from gym_minegrid.world import World
lazy from minegrid_cli.commands.policy_table import build_table, encode_csv, format_table

ARROWS = {"up": "↑", "down": "↓", "left": "←", "right": "→"}
LINE_WIDTH = 100
MAX_GRID_ROWS = 40
MAX_LISTED_OBSERVATIONS = 12
# Limit on the transitions that gradient ascent processes; corresponds to a few seconds of CPU time.
MAX_ASCENT_TRANSITIONS = 3 * 10**8


def solve(
    env: Annotated[
        str, typer.Option(help="An env id, a map file or an MDP's .npz file.")
    ] = "MineGrid6x6-v0",
    gamma: Annotated[
        float | None, typer.Option(help="The discount.", show_default="the env's own, else 1")
    ] = None,
    step_limit: Annotated[
        int | None,
        typer.Option(min=0, help="The horizon, in steps; 0 for none.", show_default="the env's"),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="Write the policy and values: a .csv table, or for a map a .png image."),
    ] = None,
) -> None:
    """Print the optimal value and policy."""
    env_kwargs = {} if step_limit is None else {"max_episode_steps": step_limit or -1}
    env_instance = resolve_env(env).make(**env_kwargs)
    world = env_instance.unwrapped.world if isinstance(env_instance.unwrapped, WorldEnv) else None
    suffix = out.suffix.lower() if out else None
    if suffix not in (None, ".csv", ".png"):
        exit_with_error(f"--out must name a .csv or .png file, not {out}")
    if suffix == ".png" and not world:
        exit_with_error(
            f"--out FILE.png draws only MineGrid maps and corridors; for {env}, use FILE.csv"
        )

    solution = exact.solve(env_instance, gamma)
    lines, policy = list(_describe_optimum(env, solution, world)), solution.policy
    if solution.policy_value < solution.value:
        policy, explanation = _search_memoryless_policy(env_instance, solution, world)
        lines += explanation
    evaluation = exact.evaluate(env_instance, policy, gamma)
    mdp = read_env(env_instance).mdp
    # Return and length are undefined if episodes never end.
    if solution.horizon or mdp.terminated.any():
        lines += _describe_evaluation(solution, evaluation)
    for line in lines:
        print(fill(line, LINE_WIDTH, subsequent_indent="  ", break_on_hyphens=False))
    if world:
        cell_evaluation = (
            evaluation if mdp.shows_state else evaluate_by_cell(env_instance, policy, gamma)
        )
        print(f"\n{_format_grid(world, policy, cell_evaluation.values)}")
    if not world or suffix == ".csv":
        policy_table = build_table(
            mdp, policy, evaluation.values, world.action_names if world else ()
        )
    if not world:
        print(f"\n{format_table(policy_table)}")
    if out and world and suffix == ".png":
        buffer = io.BytesIO()
        Image.fromarray(draw_policy(world, policy, cell_evaluation.values)).save(buffer, "PNG")
        write_atomically(out, buffer.getvalue())
    elif out:
        write_atomically(out, encode_csv(policy_table))
    if out:
        print(f"wrote {out}")


def _describe_optimum(name: str, solution: exact.Solution, world: World | None) -> Iterator[str]:
    horizon = f"horizon {solution.horizon:,}" if solution.horizon else "infinite horizon"
    yield f"{name}, γ = {solution.gamma:g}, {horizon}"
    yield f"Optimum: {solution.value:.6f}"
    if solution.route:
        actions = [_format_action(world, action) for _, action in solution.route]
        action_runs = ((action, len(list(run))) for action, run in groupby(actions))
        text = ", ".join(
            action if repeat_count == 1 else f"{action} ×{repeat_count}"
            for action, repeat_count in action_runs
        )
        is_deterministic = world and not world.slip and len(world.mdp.starts) == 1
        heading = "Optimal trajectory" + ("" if is_deterministic else " (most probable outcomes)")
        text = shorten(text, 4 * LINE_WIDTH, placeholder=" ...")
        yield f"{heading}, {len(actions):,} step{'s' * (len(actions) > 1)}: {text}"
    else:
        yield "Transitions are stochastic, so the optimal policy has no single trajectory."


def _search_memoryless_policy(
    env: gym.Env[Any, Any], solution: exact.Solution, world: World | None
) -> tuple[Floats, list[str]]:
    """Return the best policy found that depends on the observation alone, and lines to print."""
    mdp = read_env(env).mdp
    is_aliased = mdp.n_pickups or len(set(mdp.observation.tolist())) < mdp.n_states
    hidden_state = "the lightning collected" if mdp.n_pickups else "the unobserved state"
    policy_inputs = ["the steps remaining"] * bool(solution.horizon) + [hidden_state] * bool(
        is_aliased
    )
    lines = [
        f"The optimal policy found depends on {' or '.join(policy_inputs)}. Reduced to one "
        f"action per observation, its value is {solution.policy_value:.6f}."
    ]
    if not is_aliased:
        return solution.policy, lines
    # Below 3,000 transitions, the fixed overhead per step dominates the run time.
    transition_count = max(len(mdp.reward) << mdp.n_pickups, 3000)
    update_count = MAX_ASCENT_TRANSITIONS // (transition_count * (solution.horizon or 100))
    if update_count < 30:
        return solution.policy, [*lines, "On a large MDP, call `exact.ascend` to improve it."]
    [policy] = deque(exact.ascend(env, True, solution.gamma, update_count), maxlen=1)
    value = exact.evaluate(env, policy, solution.gamma).value
    if value <= solution.policy_value + 1e-6:
        return solution.policy, [*lines, "Gradient ascent finds no better memoryless policy."]
    lines.append(
        f"Gradient ascent finds a memoryless policy with value {value:.6f}. It is at best a local "
        "optimum, so a better one may exist."
    )
    is_listed = world and len(policy) <= MAX_LISTED_OBSERVATIONS
    for observation, row in enumerate(policy if is_listed else []):
        entries = (f"{_format_action(world, a)} {p:.3f}" for a, p in enumerate(row) if p >= 0.0005)
        lines.append(f"  observation {observation}: {', '.join(entries)}")
    return policy, lines


def _format_action(world: World | None, action: int) -> str:
    return world.action_names[action] if world else f"action {action}"


def _describe_evaluation(solution: exact.Solution, evaluation: exact.Evaluation) -> Iterator[str]:
    is_optimal, success_rate = solution.policy_value >= solution.value, evaluation.success_rate
    success_text = "" if math.isnan(success_rate) else f"success rate {success_rate:.1%}, "
    yield (
        f"{'Optimal policy' if is_optimal else 'That policy'}: undiscounted return "
        f"{evaluation.undiscounted:.6g}, {success_text}mean length {evaluation.length:.6g}"
    )
    goal_distance = solution.steps_to_goal
    if goal_distance and solution.horizon and goal_distance > solution.horizon:
        yield (
            f"The goal is beyond the horizon: it is {goal_distance:,} steps away and an episode "
            f"has {solution.horizon:,}. Increase it with --step-limit."
        )
    elif goal_distance and success_rate == 0 and is_optimal:
        yield f"The goal is {goal_distance:,} steps away, but at this discount it adds no return."


def _format_grid(world: World, policy: Floats, values: Floats) -> str:
    """Format each cell's most probable actions and its value, if the grid fits a terminal."""
    row_count, column_count = world.tiles.shape
    too_large_message = "The map is too large to print; --out writes it as a .png or .csv file."
    if row_count > MAX_GRID_ROWS or column_count > LINE_WIDTH:
        return too_large_message
    tile_symbols = "".join(format_layout(world.tiles).split())
    successors, entries = world.mdp.next_state.reshape(world.n_cells, -1), []
    for cell, row in enumerate(policy[world.mdp.observation]):
        is_absorbing = (successors[cell] == cell).all()
        actions = zip(world.action_names, row >= row.max() / 2, strict=True)
        text = (
            "".join(ARROWS[name] for name, is_shown in actions if is_shown) + f"{values[cell]:.3g}"
        )
        entries.append(tile_symbols[cell] if is_absorbing else tile_symbols[cell].strip(".") + text)
    width = max(map(len, entries)) + 1
    if width * column_count > LINE_WIDTH:
        return too_large_message
    grid_rows = batched(entries, column_count, strict=True)
    return "\n".join("".join(entry.rjust(width) for entry in row) for row in grid_rows)
