"""The commands that open a window: `watch`, `play` and `lesson`."""

import os
from pathlib import Path
from typing import Annotated

import typer

lazy from gym_minegrid.env_resolver import resolve_env
lazy from minegrid_cli.windows import window
lazy from minegrid_cli.windows.game import Game
lazy from minegrid_cli.windows.lesson.demos import DEMOS
lazy from minegrid_cli.windows.lesson.episode_table import format_demo
lazy from minegrid_cli.windows.lesson.scene import Lesson
lazy from minegrid_cli.windows.sources import load_scene

GifPath = Annotated[
    Path | None, typer.Option(help="Write this GIF file in place of opening a window.")
]
Seed = Annotated[int, typer.Option(min=0, help="The random seed of the first episode.")]


def watch(
    source: Annotated[
        str | None,
        typer.Argument(
            help="A model's .zip file, a run, a `train` or `compare` directory, `optimal` or "
            "`random`. With no arguments, a policy is trained by exact gradient ascent."
        ),
    ] = None,
    env: Annotated[
        str | None,
        typer.Option(
            help="An env id, a map file or an MDP; with a directory, which of its envs to show.",
            show_default="MineGrid6x6-v0",
        ),
    ] = None,
    learning: Annotated[
        bool, typer.Option("--learning", help="Play every checkpoint, from the first.")
    ] = False,
    greedy: Annotated[
        bool, typer.Option("--greedy", help="Always take the most probable action.")
    ] = False,
    overlays: Annotated[
        str, typer.Option(help="Any of arrows, values, visits and trail, separated by commas.")
    ] = "arrows,values,trail",
    seed: Seed = 0,
    out: GifPath = None,
) -> None:
    """Watch a policy's episodes, and how it changed during training."""
    window.validate_output(out)
    if out:  # Gymnasium's renderers initialise SDL, which prints errors if it finds no devices
        os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")
    learning = learning or not (source or env)
    scene = load_scene(source, env, seed, greedy, overlays=overlays, learning=learning)
    window.show_scene(scene, out)
    if out:
        print(f"wrote {out}")


def play(
    env: Annotated[str, typer.Option(help="An env id or a map file.")] = "MineGrid6x6-v0",
    seed: Seed = 0,
) -> None:
    """Control the robot with the arrow keys, and compare your return with the optimum."""
    env_definition = resolve_env(env)
    game = Game(env_definition.label, env_definition.make(), seed)
    window.require_display("`minegrid watch optimal --out FILE.gif` records the optimal policy")
    window.Window(game).run()
    if game.rollout.outcome:
        print(game.format_result())


def lesson(
    demo: Annotated[
        int | None,
        typer.Option(min=1, max=6, help="Print this demonstration's table, and play it."),
    ] = None,
    out: GifPath = None,
) -> None:
    """Follow REINFORCE on the corridor, one episode at a time."""
    if out or not demo:
        window.validate_output(out, "--out FILE.gif, or print with --demo N")
    demo = demo or (1 if out else None)
    if demo:
        print(format_demo(DEMOS[demo]()), flush=True)
    if out or window.has_display():
        window.show_scene(Lesson(demo), out)
    else:
        print("\nThere is no display to play it on; --out FILE.gif writes it as a GIF.")
    if out:
        print(f"wrote {out}")
