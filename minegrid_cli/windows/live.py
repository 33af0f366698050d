"""`minegrid train --watch`: a viewer that receives checkpoints during training.

The window runs in a separate process, so that rendering and training do not block each other.
"""

import multiprocessing
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import gymnasium as gym
import pygame
from numpy.typing import ArrayLike

from gym_minegrid.drawing.rollout import validate_env_policy
from minegrid_cli.windows.replays import Checkpoint, Replay, get_env_label
from minegrid_cli.windows.viewer import Viewer
from minegrid_cli.windows.window import Window, require_display

type PolicyCallback = Callable[[int, ArrayLike], None]  # receives (steps, policy) per checkpoint


def watch_training(
    env: gym.Env[Any, Any], train: Callable[[PolicyCallback], None], name: str
) -> None:
    """Run `train(on_policy)`, and return once it has ended and the window is closed."""
    replay = Replay(get_env_label(env), env, {name: []}, is_training=True)
    require_display("omit --watch, then run `minegrid watch RUN --learning --out FILE.gif`")
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run_viewer, args=(replay, receiver), daemon=True)
    process.start()
    receiver.close()

    def send_checkpoint(steps: int, policy: ArrayLike) -> None:
        with suppress(ConnectionError):  # training continues after the window is closed
            sender.send(Checkpoint(f"{steps:,} steps", validate_env_policy(env, policy)))

    try:
        train(send_checkpoint)
        with suppress(ConnectionError):
            sender.send(None)
        while process.is_alive():
            process.join(0.2)  # on Windows, Ctrl-C does not interrupt a wait with no timeout
    finally:
        process.kill()
        process.join()
        sender.close()


def _run_viewer(replay: Replay, receiver: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the training process handles Ctrl-C
    [checkpoints] = replay.checkpoints.values()

    def receive_checkpoints() -> None:
        with suppress(EOFError, OSError):
            while checkpoint := receiver.recv():
                checkpoints.append(checkpoint)
            replay.is_training = False
            receiver.recv()  # raises EOFError when the training process exits
        pygame.event.post(pygame.Event(pygame.QUIT))

    pygame.display.init()
    with suppress(EOFError):
        if first_checkpoint := receiver.recv():
            checkpoints.append(first_checkpoint)
            threading.Thread(target=receive_checkpoints, daemon=True).start()
            Window(Viewer([replay], learning=True)).run()
