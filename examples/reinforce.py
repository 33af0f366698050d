"""REINFORCE (Williams, 1992) in PyTorch, for any Gymnasium env with discrete actions.

python examples/reinforce.py Corridor7-v0 --gamma 0.9
"""

import argparse

import gymnasium as gym
import torch
from torch import Tensor, nn

import gym_minegrid  # noqa: F401  (registers the envs)


@torch.no_grad()
def collect_episode(env: gym.Env, network: nn.Module) -> tuple[Tensor, Tensor, Tensor]:
    """One whole episode: its observations, actions and rewards."""
    observation, _ = env.reset()
    observations, actions, rewards, done = [], [], [], False
    while not done:
        observations.append(torch.tensor(observation, dtype=torch.float32))
        actions.append(network(observations[-1]).softmax(-1).multinomial(1).item())
        observation, reward, terminated, truncated, _ = env.step(actions[-1])
        rewards.append(float(reward))
        done = terminated or truncated
    return torch.stack(observations), torch.tensor(actions), torch.tensor(rewards)


def compute_loss(network: nn.Module, episodes: list[tuple[Tensor, ...]], gamma: float) -> Tensor:
    """The mean over episodes of -Σ_t (G_t - b_t) log π(a_t|s_t). As is usual, it has no γ^t."""
    # Pad each sequence with zeros to the shape [step, episode, ...].
    observations, actions, rewards = map(nn.utils.rnn.pad_sequence, zip(*episodes, strict=True))
    mask = torch.arange(len(rewards))[:, None] < torch.tensor([len(r) for *_, r in episodes])
    returns = rewards.clone()
    for t in reversed(range(len(returns) - 1)):
        returns[t] += gamma * returns[t + 1]
    # The leave-one-out mean return is independent of the episode's actions, so it adds no bias.
    baselines = (returns.sum(1, keepdim=True) - returns) / (len(episodes) - 1)
    log_probs = torch.distributions.Categorical(logits=network(observations)).log_prob(actions)
    return -((returns - baselines) * log_probs)[mask].sum() / len(episodes)


def train(env_id: str, gamma: float = 0.99, steps: int = 50_000, seed: int = 0) -> nn.Module:
    """Return the network, which maps a flattened observation to a logit for each action."""
    env = gym.wrappers.FlattenObservation(gym.make(env_id))  # one-hot encodes Discrete observations
    if not isinstance(env.action_space, gym.spaces.Discrete):
        raise ValueError(f"{env_id} has the actions {env.action_space}, which are not Discrete")
    env.reset(seed=seed)
    torch.manual_seed(seed)
    input_size, action_count = env.observation_space.shape[0], env.action_space.n
    network = nn.Sequential(nn.Linear(input_size, 128), nn.ReLU(), nn.Linear(128, action_count))
    optimizer, step_count = torch.optim.Adam(network.parameters(), lr=0.005), 0
    while step_count < steps:
        episodes = [collect_episode(env, network) for _ in range(16)]
        optimizer.zero_grad()
        compute_loss(network, episodes, gamma).backward()
        optimizer.step()
        rewards = torch.cat([rewards for *_, rewards in episodes])
        step_count += len(rewards)
        print(f"{step_count:9,} steps: {rewards.sum() / len(episodes):8.2f} reward per episode")
    return network


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("env_id")
    for name, default in ("--gamma", 0.99), ("--steps", 50_000), ("--seed", 0):
        parser.add_argument(name, type=type(default), default=default)
    train(**vars(parser.parse_args()))
