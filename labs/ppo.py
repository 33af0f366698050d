"""A small PPO, for an env with a vector observation and discrete actions.

    python ppo.py CartPole-v1 --gamma 0.99

It takes `gae` and `compute_clipped_loss` from my_parts.py, which the notebook writes.
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from my_parts import compute_clipped_loss, gae
from torch import nn
from torch.distributions import Categorical

ROLLOUT_STEPS, EPOCHS = 512, 8
LEARNING_RATE, GAE_LAMBDA, CLIP_RANGE, ENT_COEF = 0.003, 0.9, 0.2, 0.05


def make_network(input_size, output_size):
    return nn.Sequential(nn.Linear(input_size, 64), nn.Tanh(), nn.Linear(64, output_size))


@torch.no_grad()
def collect_rollout(env, observation, actor):
    """Step from `observation`. Return an array for each field, and the last observation."""
    steps = []
    for _ in range(ROLLOUT_STEPS):
        action = actor(torch.as_tensor(observation)).softmax(-1).multinomial(1).item()
        next_observation, reward, terminated, truncated, _ = env.step(action)
        # BEGIN SOLUTION
        steps.append((observation, action, reward, next_observation, terminated, truncated))
        if terminated or truncated:
            next_observation, _ = env.reset()
        # PLANTED INSTEAD
        # if terminated or truncated:
        #     next_observation, _ = env.reset()
        # steps.append((observation, action, reward, next_observation, terminated, truncated))
        # END SOLUTION
        observation = next_observation
    return [np.array(column, np.float32) for column in zip(*steps, strict=True)], observation


def update_networks(rollout, actor, critic, optimizer, gamma):
    observations, actions, rewards, next_observations, terminated, truncated = rollout
    observations, actions = torch.tensor(observations), torch.tensor(actions).long()
    with torch.no_grad():
        old_log_probs = Categorical(logits=actor(observations)).log_prob(actions)
        values = critic(observations).squeeze(-1).numpy()
        next_values = critic(torch.tensor(next_observations)).squeeze(-1).numpy()
    advantages = gae(rewards, values, next_values, terminated, truncated, gamma, GAE_LAMBDA)
    returns = torch.tensor(advantages + values).float()
    advantages = torch.tensor((advantages - advantages.mean()) / (advantages.std() + 1e-8)).float()

    for _ in range(EPOCHS):
        policy = Categorical(logits=actor(observations))
        policy_loss = compute_clipped_loss(
            policy.log_prob(actions), old_log_probs, advantages, CLIP_RANGE
        )
        value_loss = (critic(observations).squeeze(-1) - returns).square().mean()
        optimizer.zero_grad()
        (policy_loss + value_loss - ENT_COEF * policy.entropy().mean()).backward()
        optimizer.step()


def train(env_id, gamma, steps, seed):
    """Return the total reward of each episode."""
    torch.manual_seed(seed)
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(env_id), buffer_length=steps)
    input_size = env.observation_space.shape[0]
    actor, critic = make_network(input_size, env.action_space.n), make_network(input_size, 1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], LEARNING_RATE)
    observation, _ = env.reset(seed=seed)
    for _ in range(steps // ROLLOUT_STEPS):
        rollout, observation = collect_rollout(env, observation, actor)
        update_networks(rollout, actor, critic, optimizer, gamma)
    env.close()
    return list(env.return_queue)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("env_id")
    parser.add_argument("--gamma", type=float, default=0.99)
    parser.add_argument("--steps", type=int, default=15_000)
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)
    train(**vars(parser.parse_args()))
