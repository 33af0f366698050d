"""Callbacks that run between updates, and so do not disable REINFORCE's compiled loop."""

from abc import abstractmethod
from typing import Any

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback, EventCallback
from tqdm.auto import tqdm

from gym_minegrid import exact
from gym_minegrid.validation import validate_int
from minegrid_agents.probabilities import action_probabilities


class PeriodicCallback(BaseCallback):
    """A callback for any SB3 model that runs between updates. Subclass it and implement `visit`.

    `visit` is called before training, before the first rollout after each multiple of `every`
    steps, and when training ends. As the child of an event callback, such as `EveryNTimesteps`, it
    is called at each event instead.

    :param every: steps between calls of `visit`
    :param verbose: stored as `self.verbose`
    """

    def __init__(self, every: int, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.every = validate_int("every", every, 1)
        self.due = 0

    @abstractmethod
    def visit(self) -> None:
        """Inspect `self.model`, which has taken `self.num_timesteps` steps."""

    def _on_training_start(self) -> None:
        self.due = 0

    def _on_rollout_start(self) -> None:
        self.num_timesteps = self.model.num_timesteps
        if self.num_timesteps >= self.due:
            self.due = (self.num_timesteps // self.every + 1) * self.every
            self.visit()

    def _on_step(self) -> bool:
        if isinstance(self.parent, EventCallback):  # it forwards only `on_step`
            self.visit()
        return True

    def _on_training_end(self) -> None:
        self.num_timesteps = self.model.num_timesteps
        self.visit()


class ExactEvalCallback(PeriodicCallback):
    """Logs any SB3 model's exact expected return and regret on `env`, with no sampling.

    The keys are `exact/value`, `exact/regret`, `exact/success_rate`, `exact/greedy_value` and
    `exact/greedy_regret`. `history` keeps them, with `steps`, as one dict per evaluation.

    :param env: the env to score on, or its id; it is never stepped
    :param every: steps between evaluations
    :param gamma: the discount, by default the env's own
    """

    def __init__(
        self, env: gym.Env[Any, Any] | str, every: int = 5_000, gamma: float | None = None
    ) -> None:
        super().__init__(every)
        self.env = gym.make(env) if isinstance(env, str) else env
        self.gamma = gamma
        self.history: list[dict[str, float]] = []
        exact.solve(self.env, gamma)  # reject an unsolvable env before training starts

    def visit(self) -> None:
        """Evaluate the current policy, and log the results."""
        policy = action_probabilities(self.model)
        stochastic_evaluation = exact.evaluate(self.env, policy, self.gamma)
        greedy_evaluation = exact.evaluate(self.env, exact.greedy(policy), self.gamma)
        scores = {
            "value": stochastic_evaluation.value,
            "regret": stochastic_evaluation.regret,
            "success_rate": stochastic_evaluation.success_rate,
            "greedy_value": greedy_evaluation.value,
            "greedy_regret": greedy_evaluation.regret,
        }
        self.history.append({"steps": self.num_timesteps, **scores})
        for name, score in scores.items():
            self.logger.record(f"exact/{name}", score)
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)


class ProgressBar(PeriodicCallback):
    """Implements `progress_bar=True`. SB3's own bar needs a call at every step."""

    def __init__(self, steps: int) -> None:
        super().__init__(max(1, steps // 100))
        self._total_timesteps = steps

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self._start_timesteps = self.num_timesteps
        self._progress_bar = tqdm(total=self._total_timesteps, unit=" steps")

    def visit(self) -> None:
        self._progress_bar.update(
            min(self._total_timesteps, self.num_timesteps - self._start_timesteps)
            - self._progress_bar.n
        )

    def _on_training_end(self) -> None:
        super()._on_training_end()
        self._progress_bar.close()
