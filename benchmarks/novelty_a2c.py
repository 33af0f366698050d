"""SB3's A2C with REINFORCE's novelty bonus, to separate the bonus from the rest of the rule."""

import numpy as np
from stable_baselines3 import A2C
from stable_baselines3.common.vec_env import VecEnvWrapper


class NoveltyBonus(VecEnvWrapper):
    """Adds coefficient · max |r| / (1 + visits to the next observation), except on a last step."""

    def __init__(self, envs, coefficient):
        super().__init__(envs)
        self.coefficient, self.max_abs_reward = coefficient, 0.0
        self.visit_counts = np.zeros(envs.observation_space.n)

    def reset(self):
        observations = self.venv.reset()
        np.add.at(self.visit_counts, observations, 1)
        return observations

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        self.max_abs_reward = max(self.max_abs_reward, float(abs(rewards).max()))
        bonus_scale = self.coefficient * (self.max_abs_reward or 1.0)
        bonuses = ~dones * bonus_scale / (1 + self.visit_counts[observations])
        np.add.at(self.visit_counts, observations, 1)
        return observations, rewards + bonuses, dones, infos


class NoveltyA2C(A2C):
    """A2C, trained on rewards that include REINFORCE's novelty bonus."""

    def __init__(self, policy, env, novelty_coef: float = 1.25, **kwargs):
        super().__init__(policy, NoveltyBonus(env, novelty_coef), **kwargs)
