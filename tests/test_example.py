"""examples/reinforce.py, under our own checks."""

import runpy
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from gym_minegrid import exact
from gym_minegrid.testing import check_trainer

SCRIPT_PATH = Path(__file__).parent.parent / "examples/reinforce.py"
EXAMPLE_NAMESPACE = runpy.run_path(SCRIPT_PATH)


def test_the_loss_has_reinforces_mean_gradient():
    def estimate_gradient(episodes, policy):
        logits = torch.tensor(np.log(policy), requires_grad=True)
        tensors = [tuple(map(torch.tensor, episode)) for episode in episodes]
        EXAMPLE_NAMESPACE["compute_loss"](lambda states: logits[states], tensors, 0.9).backward()
        return -logits.grad

    # With a batch size of 4, a baseline that included the episode's own return would scale the
    # expected gradient by 3/4.
    result = exact.check_gradient(
        gym.make("Corridor7-v0"), estimate_gradient, batch_size=4, batches=1000
    )
    assert result.verdict == "no gamma^t", result
    assert result.scale == pytest.approx(1, abs=0.08)


def test_it_passes_check_trainer():
    def train(env_id):
        EXAMPLE_NAMESPACE["train"](env_id, gamma=0.9, steps=15_000)

    assert check_trainer(train, gamma=0.9, time_limit_is_end=True, method="trace")


def test_continuous_actions_are_refused_by_name():
    with pytest.raises(ValueError, match=r"Pendulum-v1 has the actions Box.*not Discrete"):
        EXAMPLE_NAMESPACE["train"]("Pendulum-v1")


def test_the_command_line_improves_on_cartpole(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT_PATH), "CartPole-v1", "--steps", "8000"])
    runpy.run_path(SCRIPT_PATH, run_name="__main__")
    rewards = [float(line.split()[2]) for line in capsys.readouterr().out.splitlines()]
    assert max(rewards) > 2 * rewards[0]
