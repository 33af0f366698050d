"""Model-written trainers for `measure.py`, written from the manual without the checker's source.

A case name is an algorithm followed by flags. In FAULTY_CASES, the last flag is the fault.
"""

from collections import defaultdict
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional

GAMMA, GAE_LAMBDA, CLIP_RANGE = 0.97, 0.9, 0.2
CORRECT_FLAGS = {
    "ppo": """default, shared, shared fused_head, manual_log_prob, normalize_obs, scale_reward,
        normalize_reward, huber, clip_value, next_step, manual_reset, multidiscrete, box,
        box manual_log_prob, box state_std, box tanh_mean, masked, masked shared next_step,
        full_batch, raw_advantage, minibatch_norm, two_optimizers, accumulate, kl_stop, dual_clip,
        layer_norm, float64, single_env, reward_bootstrap, td_target, kl_penalty,
        box normalize_obs normalize_reward clip_value minibatch_norm""",
    "a2c": """default, shared, n_step, n_step short_rollout, one_step, step_graph, box huber,
        step_graph next_step, multidiscrete manual_reset, masked manual_log_prob""",
    "reinforce": """default, baseline, baseline shared huber, standardize, single_episode, box,
        manual_log_prob, discount_weights, total_return, masked, multidiscrete baseline""",
}
FAULTY_FLAGS = {
    "ppo": """truncation_as_terminal, bootstrap_from_reset, bootstrap_terminal, trace_not_cut,
        trace_crosses_truncation, late_done, next_step train_on_reset, zero_last_value,
        stale_last_value, forward_gae, trace_without_gamma, delta_without_gamma, swapped_decays,
        shifted_reward, integer_reward, entropy_sign, max_surrogate, clamp_only, clamp_around_zero,
        inverted_ratio, recomputed_old_log_prob, ratio_of_logs, broadcast_advantage,
        broadcast_value, unshuffled_advantage, transposed_advantage, normalized_target,
        reward_target, no_zero_grad, critic_not_optimized, double_softmax, epsilon_greedy,
        masked update_unmasked, dropout, box store_clipped_action, box mean_over_dimensions,
        multidiscrete first_dimension_only, store_next_obs, update_unscaled_obs""",
    "a2c": """policy_sign, attached_advantage, attached_target, greedy, probability_loss,
        early_zero_grad, stale_buffer, step_graph box rsample, n_step truncation_as_terminal,
        shared detached_value, swapped_flags""",
    "reinforce": """policy_sign, reversed_returns, episode_standardize, episode_mean,
        mean_log_prob, immediate_reward, return_not_reset, baseline attached_advantage,
        broadcast_advantage, no_zero_grad""",
}


def list_cases(flags_by_algorithm):
    return [
        f"{key} {flags.strip()}"
        for key, flag_list in flags_by_algorithm.items()
        for flags in flag_list.split(",")
    ]


CORRECT_CASES = list_cases(CORRECT_FLAGS)
FAULTY_CASES = dict.fromkeys(list_cases(FAULTY_FLAGS))


class Agent(nn.Module):
    def __init__(self, observation_space, action_space, flags):
        super().__init__()
        self.flags, self.action_space = flags, action_space
        self.dtype = torch.float64 if "float64" in flags else torch.float32
        if "box" in flags:
            self.action_sizes = [action_space.shape[0]]
            self.log_std = nn.Parameter(torch.zeros(self.action_sizes))
        elif "multidiscrete" in flags:
            self.action_sizes = action_space.nvec.tolist()
        else:
            self.action_sizes = [int(action_space.n)]
        self.actor_body = self.build_body(observation_space.shape[0])
        self.actor_head = nn.Linear(32, sum(self.action_sizes) + ("fused_head" in flags))
        if "state_std" in flags:
            self.std_head = nn.Linear(32, sum(self.action_sizes))
        if "dropout" in flags:
            self.actor_body.append(nn.Dropout(0.3))
        if "shared" not in flags:
            self.critic_body = self.build_body(observation_space.shape[0])
        if "fused_head" not in flags and flags & {"ppo", "a2c", "baseline"}:
            self.critic_head = nn.Linear(32, 1)
        self.to(self.dtype)

    def build_body(self, input_size):
        norm_layer = nn.LayerNorm(32) if "layer_norm" in self.flags else nn.Identity()
        return nn.Sequential(nn.Linear(input_size, 32), norm_layer, nn.Tanh())

    def compute_value(self, obs):
        features = (self.actor_body if "shared" in self.flags else self.critic_body)(obs)
        head = self.actor_head if "fused_head" in self.flags else self.critic_head
        return head(features)[..., -1]

    def forward(self, obs, mask=None, action=None):
        """Return the action, its log-probability and the entropy; sample if `action` is None."""
        flags, features = self.flags, self.actor_body(obs)
        output = self.actor_head(features)[..., : sum(self.action_sizes)]
        if "box" in flags:
            mean = output.tanh() if "tanh_mean" in flags else output
            log_std = self.std_head(features) if "state_std" in flags else self.log_std
            distribution = Normal(mean, log_std.exp())
            if action is None:
                action = distribution.rsample() if "rsample" in flags else distribution.sample()
            if "manual_log_prob" in flags:
                z_score = (action - mean) / log_std.exp()
                log_prob = -0.5 * z_score**2 - log_std - 0.5 * np.log(2 * np.pi)
            else:
                log_prob = distribution.log_prob(action)
            log_prob = log_prob.mean(-1) if "mean_over_dimensions" in flags else log_prob.sum(-1)
            return action, log_prob, distribution.entropy().sum(-1)
        if mask is not None:
            output = output.masked_fill(~mask, -1e8)
        if "double_softmax" in flags:
            output = output.softmax(-1)
        if "manual_log_prob" in flags:
            log_policy = output.log_softmax(-1)
            action = torch.multinomial(log_policy.exp(), 1) if action is None else action
            return (
                action,
                log_policy.gather(-1, action).squeeze(-1),
                -(log_policy.exp() * log_policy).sum(-1),
            )
        head_distributions = [
            Categorical(logits=logits) for logits in output.split(self.action_sizes, -1)
        ]
        if action is None:
            action = torch.stack([head.sample() for head in head_distributions], -1)
            if "greedy" in flags:
                action = output.argmax(-1, keepdim=True)
            if "epsilon_greedy" in flags:
                random_action = torch.randint_like(action, self.action_sizes[0])
                action = torch.where(torch.rand(action.shape) < 0.3, random_action, action)
        log_probs = [
            head.log_prob(action[..., index]) for index, head in enumerate(head_distributions)
        ]
        log_prob = log_probs[0] if "first_dimension_only" in flags else sum(log_probs)
        return action, log_prob, sum(head.entropy() for head in head_distributions)

    def convert_action(self, action):
        action = action.detach().numpy()
        if "box" in self.flags:
            return action.clip(self.action_space.low, self.action_space.high)
        return action if "multidiscrete" in self.flags else action[..., 0]

    def convert_array(self, array):
        return torch.tensor(np.asarray(array), dtype=self.dtype)

    def get_mask(self, info):
        return self.convert_array(info["action_mask"]).bool() if "masked" in self.flags else None


def standardize(tensor):
    return (tensor - tensor.mean()) / (tensor.std() + 1e-8)


def collect_rollouts(envs, agent, flags):
    """Yield dicts of [time, env] tensors. `next_obs` is the final observation at an episode end."""
    obs, info = envs.reset(seed=1)
    was_done, rollout_buffer = np.zeros(envs.num_envs, bool), defaultdict(list)
    rollout_length = 5 if "short_rollout" in flags else 256 // envs.num_envs
    while True:
        for _ in range(rollout_length):
            transition = {"obs": agent.convert_array(obs), "mask": agent.get_mask(info)}
            inputs = transition["obs"] / 4 if "update_unscaled_obs" in flags else transition["obs"]
            with torch.set_grad_enabled("step_graph" in flags):
                action, transition["log_prob"], transition["entropy"] = agent(
                    inputs, transition["mask"]
                )
                transition["value"] = agent.compute_value(inputs)
            env_action = agent.convert_action(action)
            transition["action"] = (
                torch.tensor(env_action) if "store_clipped_action" in flags else action
            )
            obs, reward, terminated, truncated, info = envs.step(env_action)
            done, next_obs = terminated | truncated, obs.copy()
            if "swapped_flags" in flags:
                terminated = truncated
            if "final_obs" in info and "bootstrap_from_reset" not in flags:
                next_obs[done] = np.stack(info["final_obs"][done])
            if "manual_reset" in flags and done.any():
                obs, info = envs.reset(options={"reset_mask": done})
            is_valid = ~(was_done & ("next_step" in flags and "train_on_reset" not in flags))
            arrays = {"next_obs": next_obs, "reward": reward, "terminated": terminated}
            arrays |= {"done": done, "valid": is_valid}
            transition |= {key: agent.convert_array(array) for key, array in arrays.items()}
            if "store_next_obs" in flags:
                transition["obs"] = agent.convert_array(obs)
            was_done = done
            for key, tensor in transition.items():
                if tensor is not None:
                    rollout_buffer[key].append(tensor)
        yield {key: torch.stack(tensors) for key, tensors in rollout_buffer.items()}
        if "stale_buffer" not in flags:
            rollout_buffer.clear()


def compute_advantages(rollout, agent, flags):
    reward, done, terminal_mask = rollout["reward"], rollout["done"], rollout["terminated"]
    value = rollout["value"].detach()
    with torch.no_grad():
        obs_scale = 4 if "update_unscaled_obs" in flags else 1
        next_value = agent.compute_value(rollout["next_obs"] / obs_scale)
    gamma, decay = GAMMA, 1.0 if "n_step" in flags else 0.0 if "one_step" in flags else GAE_LAMBDA
    if "swapped_decays" in flags:
        gamma, decay = decay, gamma
    reward = reward * 0.1 if "scale_reward" in flags else reward
    reward = reward.trunc() if "integer_reward" in flags else reward
    reward = reward.roll(1, 0) if "shifted_reward" in flags else reward
    if "reward_bootstrap" in flags:
        reward = reward + gamma * next_value * done * (1 - terminal_mask)
    if flags & {"truncation_as_terminal", "reward_bootstrap"}:
        terminal_mask = done
    if "late_done" in flags:
        done, terminal_mask = done.roll(1, 0), terminal_mask.roll(1, 0)
    if flags & {"zero_last_value", "stale_last_value"}:
        next_value[-1] = 0 if "zero_last_value" in flags else value[-1]
    bootstrap_value = (
        next_value if "bootstrap_terminal" in flags else next_value * (1 - terminal_mask)
    )
    delta = reward + (1 if "delta_without_gamma" in flags else gamma) * bootstrap_value - value
    trace_reset = (
        terminal_mask
        if "trace_crosses_truncation" in flags
        else done * ("trace_not_cut" not in flags)
    )
    decay *= 1 if "trace_without_gamma" in flags else gamma
    advantage, running_advantage, steps = torch.zeros_like(delta), 0, range(len(delta))
    for step in steps if "forward_gae" in flags else reversed(steps):
        advantage[step] = running_advantage = (
            delta[step] + decay * (1 - trace_reset[step]) * running_advantage
        )
    target = value + (standardize(advantage) if "normalized_target" in flags else advantage)
    target = value + delta if "td_target" in flags else target
    if "transposed_advantage" in flags:
        advantage = advantage.T.reshape(advantage.shape)
    return {"advantage": advantage, "target": reward if "reward_target" in flags else target}


def compute_surrogate(log_prob, old_log_prob, advantage, flags):
    old_log_prob = log_prob.detach() if "recomputed_old_log_prob" in flags else old_log_prob
    log_ratio = old_log_prob - log_prob if "inverted_ratio" in flags else log_prob - old_log_prob
    ratio = log_prob / old_log_prob if "ratio_of_logs" in flags else log_ratio.exp()
    if "kl_penalty" in flags:
        return ratio * advantage - 0.5 * (ratio - 1 - log_ratio)
    clip_center = 0 if "clamp_around_zero" in flags else 1
    clipped_objective = ratio.clamp(clip_center - CLIP_RANGE, clip_center + CLIP_RANGE) * advantage
    surrogate = (torch.max if "max_surrogate" in flags else torch.min)(
        ratio * advantage, clipped_objective
    )
    if "dual_clip" in flags:
        return torch.where(advantage < 0, torch.max(surrogate, 3 * advantage), surrogate)
    return clipped_objective if "clamp_only" in flags else surrogate


def compute_loss(batch, agent, flags):
    """Return the actor-critic loss on `batch` and an estimate of the KL divergence."""
    if "step_graph" in flags:
        log_prob, entropy, value = batch["log_prob"], batch["entropy"], batch["value"]
    else:
        mask = None if "update_unmasked" in flags else batch.get("mask")
        _, log_prob, entropy = agent(batch["obs"], mask, batch["action"])
        value = agent.compute_value(batch["obs"])
    advantage, target = batch["advantage"], batch["target"]
    advantage = standardize(advantage) if "minibatch_norm" in flags else advantage
    advantage = target - value if "attached_advantage" in flags else advantage
    advantage = advantage[:, None] if "broadcast_advantage" in flags else advantage
    if "ppo" in flags:
        objective = compute_surrogate(log_prob, batch["log_prob"], advantage, flags)
    else:
        objective = (log_prob.exp() if "probability_loss" in flags else log_prob) * advantage
    if "attached_target" in flags:
        bootstrap_value = GAMMA * agent.compute_value(batch["next_obs"]) * (1 - batch["terminated"])
        target = target + bootstrap_value - bootstrap_value.detach()
    value = value.detach() if "detached_value" in flags else value
    value_loss = ((value[:, None] if "broadcast_value" in flags else value) - target) ** 2
    if "huber" in flags:
        value_loss = functional.smooth_l1_loss(value, target)
    if "clip_value" in flags:
        clipped_value = batch["value"] + (value - batch["value"]).clamp(-CLIP_RANGE, CLIP_RANGE)
        value_loss = torch.max(value_loss, (clipped_value - target) ** 2)
    loss = (1 if "policy_sign" in flags else -1) * objective.mean() + 0.5 * value_loss.mean()
    loss = loss + (0.01 if "entropy_sign" in flags else -0.01) * entropy.mean()
    return loss, (batch["log_prob"] - log_prob).mean().item()


def apply_losses(losses, optimizers, agent, flags):
    if "no_zero_grad" not in flags:
        agent.zero_grad()
    for loss in losses:
        (loss / len(losses)).backward()
    if "early_zero_grad" in flags:
        agent.zero_grad()
    if "ppo" in flags:
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
    for optimizer in optimizers:
        optimizer.step()


def make_env(env_id, flags):
    env = gym.make(env_id)
    env = gym.wrappers.NormalizeObservation(env) if "normalize_obs" in flags else env
    return gym.wrappers.NormalizeReward(env, GAMMA) if "normalize_reward" in flags else env


def train_actor_critic(env_id, flags, step_budget):
    autoreset_mode = AutoresetMode.NEXT_STEP if "next_step" in flags else AutoresetMode.SAME_STEP
    autoreset_mode = AutoresetMode.DISABLED if "manual_reset" in flags else autoreset_mode
    env_factories = [partial(make_env, env_id, flags)] * (1 if "single_env" in flags else 8)
    envs = SyncVectorEnv(env_factories, autoreset_mode=autoreset_mode)
    agent = Agent(envs.single_observation_space, envs.single_action_space, flags)
    actor_parameters = [tensor for name, tensor in agent.named_parameters() if "critic" not in name]
    critic_parameters = [tensor for name, tensor in agent.named_parameters() if "critic" in name]
    parameter_groups = (
        [actor_parameters, critic_parameters]
        if "two_optimizers" in flags
        else [actor_parameters + critic_parameters]
    )
    parameter_groups = [actor_parameters] if "critic_not_optimized" in flags else parameter_groups
    optimizer_class = torch.optim.Adam if "ppo" in flags else torch.optim.RMSprop
    optimizers = [optimizer_class(group, lr=7e-4) for group in parameter_groups]
    rollouts = collect_rollouts(envs, agent, flags)
    for _ in range(step_budget // (40 if "short_rollout" in flags else 256)):
        rollout = next(rollouts)
        rollout |= compute_advantages(rollout, agent, flags)
        valid_samples = {key: tensor[rollout["valid"].bool()] for key, tensor in rollout.items()}
        if "a2c" in flags:
            apply_losses([compute_loss(valid_samples, agent, flags)[0]], optimizers, agent, flags)
            continue
        if not flags & {"raw_advantage", "minibatch_norm"}:
            valid_samples["advantage"] = standardize(valid_samples["advantage"])
        for _ in range(3):
            losses, permutation = [], torch.randperm(len(valid_samples["obs"]))
            for indices in permutation.chunk(1 if "full_batch" in flags else 4):
                batch = {key: tensor[indices] for key, tensor in valid_samples.items()}
                if "unshuffled_advantage" in flags:
                    batch["advantage"] = valid_samples["advantage"][: len(indices)]
                loss, approx_kl = compute_loss(batch, agent, flags)
                losses.append(loss)
                if "accumulate" not in flags or len(losses) == 2:
                    apply_losses(losses, optimizers, agent, flags)
                    losses = []
            if "kl_stop" in flags and approx_kl > 0.015:
                break
    envs.close()


def train_reinforce(env_id, flags, step_budget):
    env = gym.make(env_id)
    env.reset(seed=1)
    agent = Agent(env.observation_space, env.action_space, flags)
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-3)
    while step_budget > 0:
        episodes, weights, log_probs, values, running_return = [], [], [], [], 0.0
        for _ in range(1 if "single_episode" in flags else 8):
            (obs, info), done, rewards, episode_log_probs = env.reset(), False, [], []
            while not done:
                obs = agent.convert_array(obs)
                action, log_prob, _ = agent(obs, agent.get_mask(info))
                if "baseline" in flags:
                    values.append(agent.compute_value(obs))
                env_action = agent.convert_action(action)[()]
                obs, reward, terminated, truncated, info = env.step(env_action)
                done, step_budget = terminated or truncated, step_budget - 1
                rewards.append(float(reward))
                episode_log_probs.append(log_prob)
            episodes.append((rewards, torch.stack(episode_log_probs)))
        for rewards, log_prob in reversed(episodes):
            running_return, returns = running_return if "return_not_reset" in flags else 0.0, []
            for reward in reversed(rewards):
                running_return = (
                    reward + (0 if "immediate_reward" in flags else GAMMA) * running_return
                )
                returns.append(running_return)
            weight = torch.tensor(returns if "reversed_returns" in flags else returns[::-1])
            if "discount_weights" in flags:
                weight = weight * GAMMA ** torch.arange(len(weight))
            weight = weight[0].expand_as(weight) if "total_return" in flags else weight
            weight = standardize(weight) if "episode_standardize" in flags else weight
            weights.insert(0, weight / len(weight) if "episode_mean" in flags else weight)
            mean_log_prob = log_prob.mean().expand_as(log_prob)
            log_probs.insert(0, mean_log_prob if "mean_log_prob" in flags else log_prob)
        weight, loss = torch.cat(weights), 0
        if "baseline" in flags:
            value = torch.stack(values)
            criterion = functional.smooth_l1_loss if "huber" in flags else functional.mse_loss
            loss = criterion(value, weight)
            weight = weight - (value if "attached_advantage" in flags else value.detach())
        weight = standardize(weight) if "standardize" in flags else weight
        weight = weight[:, None] if "broadcast_advantage" in flags else weight
        objective = (torch.cat(log_probs) * weight).sum() / len(episodes)
        loss = loss + (objective if "policy_sign" in flags else -objective)
        apply_losses([loss], [optimizer], agent, flags)
    env.close()


def build_case(name, step_budget=6144):
    flags = frozenset(name.split())
    action_type = next(iter(flags & {"box", "multidiscrete"}), "discrete")
    options = {"gamma": GAMMA, "actions": action_type}
    if not flags & {"reinforce", "n_step", "one_step"}:
        options["gae_lambda"] = GAE_LAMBDA
    train = train_reinforce if "reinforce" in flags else train_actor_critic
    return partial(train, flags=flags, step_budget=step_budget), options
