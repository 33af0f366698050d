"""PPO, REINFORCE and online actor-critic in PyTorch, with correct variants and faults as switches.

python benchmarks/checks/torch_trainers.py ENV_ID [SWITCH ...] trains the PPO.
"""

import copy
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, MultivariateNormal, Normal
from torch.nn import functional

GAMMA, GAE_LAMBDA, CLIP_RANGE = 0.99, 0.95, 0.2


class ActorCritic(nn.Module):
    def __init__(self, observation_space, action_space, switches):
        super().__init__()
        self.switches = switches
        self.is_box = isinstance(action_space, gym.spaces.Box)
        self.action_sizes = np.ravel(
            getattr(action_space, "nvec", getattr(action_space, "n", 0))
        ).tolist()
        if self.is_box:
            self.action_sizes = [action_space.shape[0]]
            self.log_std = nn.Parameter(torch.full(action_space.shape, -0.5))
        dropout = nn.Dropout(0.1 * ("dropout" in switches))
        self.actor = nn.Sequential(nn.Linear(observation_space.shape[0], 32), nn.Tanh(), dropout)
        self.critic = nn.Sequential(nn.Linear(observation_space.shape[0], 32), nn.Tanh())
        if "shared" in switches:
            self.critic = self.actor
        head_sizes = self.action_sizes if "split_heads" in switches else [sum(self.action_sizes)]
        self.policy_heads = nn.ModuleList(nn.Linear(32, head_size) for head_size in head_sizes)
        self.value_head = nn.Linear(32, 1)

    def compute_values(self, observations):
        return self.value_head(self.critic(observations)).squeeze(-1)

    def evaluate_actions(self, observations, masks, actions=None):
        """Actions (sampled if None), their log-probabilities [row, component], and entropies."""
        switches, features, is_update = self.switches, self.actor(observations), actions is not None
        outputs = torch.cat([head(features) for head in self.policy_heads], -1)
        if self.is_box:
            return self.evaluate_gaussian(outputs, actions)
        if "masks" in switches and not (is_update and "update_unmasked" in switches):
            outputs = outputs.masked_fill(~masks, -1e8)
        if "double_softmax" in switches:
            outputs = outputs.softmax(-1)
        component_logits = (outputs / (2 if "temperature" in switches else 1)).split(
            self.action_sizes, -1
        )
        if not is_update:
            logit_scale = (
                100 if "greedy" in switches else 2 if "sampling_temperature" in switches else 1
            )
            actions = torch.stack(
                [Categorical(logits=logit_scale * p).sample() for p in component_logits], -1
            )
        if "manual_log_prob" in switches:
            log_policy = component_logits[0].log_softmax(-1)
            return actions, log_policy.gather(-1, actions), -(log_policy.exp() * log_policy).sum(-1)
        policies = [Categorical(logits=logits) for logits in component_logits]
        log_probs = torch.stack([p.log_prob(actions[:, i]) for i, p in enumerate(policies)], -1)
        return actions, log_probs, sum(policy.entropy() for policy in policies)

    def evaluate_gaussian(self, mean, actions):
        switches, std, is_update = self.switches, self.log_std.exp(), actions is not None
        std = std.detach() if "std_detached" in switches else std
        if not is_update:
            actions = mean + std * torch.randn_like(mean) * ("greedy" not in switches)
        if "manual_log_prob" in switches:
            return actions, -0.5 * ((actions - mean) / std) ** 2 - self.log_std, self.log_std.sum()
        if "multivariate" in switches:
            policy = MultivariateNormal(mean, torch.diag(std**2))
            return actions, policy.log_prob(actions)[:, None], policy.entropy()
        policy = Normal(mean, std)
        log_probs = policy.log_prob(actions)
        if "tanh" in switches and (is_update or "tanh_in_update_only" not in switches):
            log_probs = log_probs - torch.log(1 - actions.tanh() ** 2 + 1e-6)
        if "mean_over_dimensions" in switches:
            log_probs = log_probs.mean(-1, keepdim=True)
        return actions, log_probs, policy.entropy().sum(-1)


def make_envs(env_id, switches):
    autoreset_mode = "SameStep"
    if switches & {"next_step", "autoreset_step_trained"}:
        autoreset_mode = "NextStep"
    elif "manual_reset" in switches:
        autoreset_mode = "Disabled"

    def make_env():
        env = gym.make(env_id)
        if "normalise_observations" in switches:
            env = gym.wrappers.NormalizeObservation(env)
        return gym.wrappers.NormalizeReward(env) if "scale_rewards" in switches else env

    vector_class = gym.vector.SyncVectorEnv
    if "subprocesses" in switches:
        vector_class = partial(gym.vector.AsyncVectorEnv, context="fork")
    return vector_class(
        [make_env] * (2 if "subprocesses" in switches else 8), autoreset_mode=autoreset_mode
    )


def generate_steps(envs, model, switches, device):
    """Yields a dict of [env] tensors for each vector step."""
    to_tensor = partial(torch.as_tensor, device=device)
    observations, info = envs.reset(seed=0)
    autoreset_mode, is_valid = envs.metadata["autoreset_mode"].value, np.ones(envs.num_envs, bool)
    reward_mean, step_count = 0.0, 0
    while True:
        step = {"observations": to_tensor(observations), "masks": to_tensor(info["action_mask"])}
        with torch.no_grad():
            actions, log_probs, _ = model.evaluate_actions(step["observations"], step["masks"])
        env_actions = actions
        if model.is_box:
            env_actions = actions.tanh() if "tanh" in switches else actions.clamp(-1, 1)
        env_action_array = env_actions.cpu().numpy().reshape(envs.action_space.shape)
        observations, rewards, terminated, truncated, info = envs.step(env_action_array)
        final_observations, done = observations.copy(), terminated | truncated
        if autoreset_mode == "SameStep" and done.any() and "reset_observation" not in switches:
            final_observations[done] = np.stack(info["final_obs"][done])
        if autoreset_mode == "Disabled" and done.any():
            observations, reset_info = envs.reset(options={"reset_mask": done})
            info["action_mask"][done] = reset_info["action_mask"][done]
        step_count += 1
        reward_mean += (rewards.mean() - reward_mean) / step_count
        rewards = rewards - reward_mean * ("centred_rewards" in switches)
        rewards = rewards.clip(-1, 1) if "clipped_rewards" in switches else rewards
        rewards = rewards * (0.1 if "small_rewards" in switches else 1)
        arrays = {"rewards": np.float32(rewards), "final": final_observations, "is_valid": is_valid}
        arrays |= {"terminated": terminated, "truncated": truncated}
        step |= {
            "actions": env_actions if "clipped_action" in switches else actions,
            "old": log_probs,
        }
        yield step | {name: to_tensor(array) for name, array in arrays.items()}
        if autoreset_mode == "NextStep" and "autoreset_step_trained" not in switches:
            is_valid = ~done


def compute_advantages(rollout, values, next_values, switches):
    rewards, terminated = rollout["rewards"], rollout["terminated"]
    done = terminated | rollout["truncated"]
    if "truncation_as_termination" in switches:
        terminated = done
    if "bootstrap_after_termination" in switches:
        terminated = torch.zeros_like(done)
    if "sum_crosses_truncation" in switches:
        done = terminated
    if "dones_ignored" in switches:
        next_values = torch.cat([values[1:], next_values[-1:]])
        terminated = done = torch.zeros_like(done)
    if "dones_late" in switches:
        terminated, done = (
            torch.cat([flags[:1] & False, flags[:-1]]) for flags in (terminated, done)
        )
    if "dones_inverted" in switches:
        terminated, done = ~terminated, ~done
    if "no_last_value" in switches:
        next_values = torch.cat([next_values[:-1], next_values[-1:] * done[-1]])
    if "late_rewards" in switches:
        rewards = rewards.roll(1, 0)
    if "current_value_as_next" in switches:
        next_values = values
    if "values_swapped" in switches:
        values, next_values = next_values, values
    gae_lambda = 0 if "td" in switches else 1 if "n_step" in switches else GAE_LAMBDA
    decay = gae_lambda * (1 if "decay_without_gamma" in switches else GAMMA)
    discount = 1 if "delta_without_gamma" in switches else GAMMA
    deltas = rewards + discount * next_values * ~terminated - values
    advantages, running_advantage = torch.zeros_like(deltas), 0
    for step in range(len(deltas))[:: 1 if "forward_sum" in switches else -1]:
        running_advantage = advantages[step] = (
            deltas[step] + decay * running_advantage * ~done[step]
        )
    return advantages


def standardise(values):
    return (values - values.mean()) / (values.std() + 1e-8)


def compute_policy_loss(log_probs, old_log_probs, advantages, switches):
    if "a2c" in switches or "no_ratio" in switches:
        return -(log_probs.sum(-1) * advantages).mean()
    if "old_recomputed" in switches:
        old_log_probs = log_probs.detach()
    if "old_not_detached" in switches:
        old_log_probs = log_probs
    log_ratio = (log_probs - old_log_probs).sum(-1)
    if "ratio_per_dimension" in switches:
        log_ratio, advantages = log_probs - old_log_probs, advantages[:, None]
    if "advantages_broadcast" in switches:
        advantages = advantages[:, None]
    ratio = (-log_ratio if "ratio_inverted" in switches else log_ratio).exp()
    if "ratio_without_exp" in switches:
        ratio = log_ratio
    if "kl_penalty" in switches:
        return (0.5 * (ratio - 1 - log_ratio) - ratio * advantages).mean()
    upper_bound = 9 if "no_upper_bound" in switches else 1.28 if "asymmetric" in switches else 1.2
    clipped_ratio = ratio if "no_clipping" in switches else ratio.clamp(1 - CLIP_RANGE, upper_bound)
    if "clipped_term_only" in switches:
        return -(clipped_ratio * advantages).mean()
    if "min_before_advantage" in switches:
        return -(torch.minimum(ratio, clipped_ratio) * advantages).mean()
    combine_terms = torch.maximum if "max_for_min" in switches else torch.minimum
    objective = combine_terms(ratio * advantages, clipped_ratio * advantages).mean()
    return objective if "negated_loss" in switches else -objective


def compute_value_loss(values, old_values, targets, switches):
    if "huber" in switches:
        return functional.smooth_l1_loss(values, targets)
    losses = (values - (targets[:, None] if "value_broadcast" in switches else targets)) ** 2
    if "value_clipped_around_zero" in switches:
        return torch.maximum(losses, (values.clamp(-CLIP_RANGE, CLIP_RANGE) - targets) ** 2).mean()
    if switches & {"clipped_value", "value_min_for_max"}:
        clipped_values = old_values + (values - old_values).clamp(-CLIP_RANGE, CLIP_RANGE)
        combine_terms = torch.minimum if "value_min_for_max" in switches else torch.maximum
        losses = combine_terms(losses, (clipped_values - targets) ** 2)
    return losses.mean()


def train_ppo(env_id, switches=frozenset(), device="cpu", total_steps=50_000):
    envs = make_envs(env_id, switches)
    try:
        model = ActorCritic(envs.single_observation_space, envs.single_action_space, switches)
        omitted_name = "value_head" if "critic_not_optimized" in switches else None
        omitted_name = "log_std" if "std_not_optimized" in switches else omitted_name
        named_parameters = model.to(device).named_parameters()
        optimizer = torch.optim.Adam(
            [p for n, p in named_parameters if n.split(".")[0] != omitted_name], 1e-3
        )
        actor = copy.deepcopy(model) if switches & {"old_policy", "old_policy_stale"} else model
        step_iterator, rollout_length = (
            generate_steps(envs, actor, switches, device),
            8 if "a2c" in switches else 64,
        )
        rollout_buffer = []
        for _ in range(total_steps // (rollout_length * envs.num_envs)):
            rollout_buffer = rollout_buffer if "buffer_not_cleared" in switches else []
            rollout_buffer += [next(step_iterator) for _ in range(rollout_length)]
            rollout = {
                name: torch.stack([s[name] for s in rollout_buffer]) for name in rollout_buffer[0]
            }
            update_ppo(model, optimizer, rollout, switches)
            if "old_policy" in switches:
                actor.load_state_dict(model.state_dict())
    finally:
        envs.close()


def update_ppo(model, optimizer, rollout, switches):
    if "statistics_changed" in switches:
        rollout["observations"] = 0.9 * rollout["observations"] + 0.05
    with torch.no_grad():
        values = model.compute_values(rollout["observations"])
        next_values = model.compute_values(rollout["final"])
    advantages = compute_advantages(rollout, values, next_values, switches)
    if "advantages_transposed" in switches:
        advantages = advantages.T.reshape(advantages.shape)
    if "advantages_late" in switches:
        advantages = advantages.roll(1, 0)
    targets = values + (
        standardise(advantages) if "standardised_target" in switches else advantages
    )
    targets = advantages if "advantage_as_target" in switches else targets
    targets = rollout["rewards"] if "reward_as_target" in switches else targets
    advantages = targets if "returns_as_advantages" in switches else advantages
    advantages = standardise(advantages) if "standardise_rollout" in switches else advantages
    rollout |= {"values": values, "advantages": advantages, "targets": targets}
    valid_samples = {name: tensor[rollout["is_valid"]] for name, tensor in rollout.items()}
    epoch_count = 1 if switches & {"a2c", "one_epoch"} else 3
    for _ in range(epoch_count):
        permutation = torch.randperm(len(valid_samples["old"]))
        for indices in permutation.chunk(1 if switches & {"a2c", "full_batch"} else 4):
            batch = {name: tensor[indices] for name, tensor in valid_samples.items()}
            for name in ("advantages", "actions", "targets", "old"):
                if f"{name}_not_shuffled" in switches:
                    batch[name] = valid_samples[name][: len(indices)]
            _, log_probs, entropy = model.evaluate_actions(
                batch["observations"], batch["masks"], batch["actions"]
            )
            values, advantages = model.compute_values(batch["observations"]), batch["advantages"]
            if "advantage_not_detached" in switches:
                advantages = batch["targets"] - values
            if not switches & {"raw_advantages", "standardise_rollout"}:
                advantages = standardise(advantages)
            loss = compute_policy_loss(log_probs, batch["old"], advantages, switches)
            loss += 0.5 * compute_value_loss(values, batch["values"], batch["targets"], switches)
            loss += (0.01 if "entropy_sign" in switches else -0.01) * entropy.mean()
            if "no_zero_grad" not in switches:
                optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            if "zero_grad_before_step" in switches:
                optimizer.zero_grad()
            optimizer.step()


def compute_returns(rewards, switches):
    returns, running_return = [], 0.0
    for reward in rewards if "forward_sum" in switches else reversed(rewards):
        running_return = reward + (1 if "no_discount" in switches else GAMMA) * running_return
        returns.append(running_return)
    returns = torch.tensor(returns if switches & {"reversed", "forward_sum"} else returns[::-1])
    if "discounted_states" in switches:
        return returns * GAMMA ** torch.arange(len(returns))
    if switches & {"episode_return", "episode_mean"}:
        return (returns[0] if "episode_return" in switches else returns.mean()).expand(len(returns))
    if "reward_for_return" in switches:
        return torch.tensor(rewards)
    return standardise(returns) if "episode_standardised" in switches else returns


def train_reinforce(env_id, switches=frozenset()):
    """Train REINFORCE, retaining the autograd graph of each step's forward pass."""
    env = gym.make(env_id)
    actor = nn.Sequential(
        nn.Linear(env.observation_space.shape[0], 32),
        nn.ReLU(),
        nn.Linear(32, env.action_space.n),
        nn.Softmax(-1),
    )
    critic = nn.Linear(env.observation_space.shape[0], 1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-2)
    for _ in range(400):
        losses = []
        for _ in range(1 if "one_episode" in switches else 12):
            (observation, _), done, steps = env.reset(), False, []
            while not done:
                observation = torch.as_tensor(observation)
                probabilities = actor(observation)
                action = probabilities.multinomial(1).item()
                value = critic(observation)[0] if "baseline" in switches else torch.zeros(())
                observation, reward, terminated, truncated, _ = env.step(action)
                steps.append((probabilities[action], value, reward))
                done = terminated or truncated
            action_probabilities, values, rewards = zip(*steps, strict=True)
            action_probabilities, advantages = (
                torch.stack(action_probabilities),
                compute_returns(rewards, switches) - torch.stack(values),
            )
            loss_terms = (
                -(
                    action_probabilities
                    if "probability_loss" in switches
                    else action_probabilities.log()
                )
                * advantages.detach()
            )
            loss_terms = loss_terms * (-1 if "negated_loss" in switches else 1) + advantages**2
            losses.append(loss_terms.mean() if "episode_length" in switches else loss_terms.sum())
        optimizer.zero_grad()
        torch.stack(losses).mean().backward()
        optimizer.step()


def train_online(env_id, switches=frozenset()):
    """One-step actor-critic, with an update after every step and an optimizer for each network."""
    env = gym.make(env_id)
    actor, critic = (nn.Linear(env.observation_space.shape[0], n) for n in (env.action_space.n, 1))
    optimizers = [torch.optim.SGD(network.parameters(), 0.01) for network in (actor, critic)]
    observation, _ = env.reset()
    for _ in range(5000):
        policy = Categorical(logits=actor(torch.as_tensor(observation)))
        action, value = policy.sample(), critic(torch.as_tensor(observation))
        observation, reward, terminated, truncated, _ = env.step(action.item())
        terminated |= truncated and "truncation_as_termination" in switches
        target = reward + GAMMA * critic(torch.as_tensor(observation)) * (not terminated)
        td_error = (target if "target_not_detached" in switches else target.detach()) - value
        losses = -policy.log_prob(action) * td_error.detach(), td_error**2
        for optimizer, loss in zip(optimizers, losses, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if terminated or truncated:
            observation, _ = env.reset()


TRAINERS = {"ppo": train_ppo, "reinforce": train_reinforce, "online": train_online}
# Each case is a trainer name followed by option flags. "box" and "multidiscrete"
# select the action space.
CORRECT_CASES = [
    *("ppo", "ppo shared", "ppo next_step", "ppo manual_reset", "ppo subprocesses", "ppo masks"),
    *("ppo manual_log_prob", "ppo temperature", "ppo normalise_observations", "ppo scale_rewards"),
    *("ppo small_rewards", "ppo huber", "ppo clipped_value", "ppo raw_advantages", "ppo td"),
    *("ppo standardise_rollout", "ppo n_step", "ppo one_epoch", "ppo full_batch", "ppo asymmetric"),
    *(
        "ppo kl_penalty",
        "ppo old_policy",
        "ppo multidiscrete",
        "ppo multidiscrete split_heads masks",
    ),
    *("ppo box", "ppo box tanh", "ppo box manual_log_prob", "ppo box multivariate"),
    "ppo box next_step normalise_observations scale_rewards clipped_value",
    *("ppo a2c n_step raw_advantages", "ppo a2c box shared", "ppo a2c scale_rewards huber"),
    *("reinforce", "reinforce one_episode", "reinforce baseline", "reinforce baseline one_episode"),
    *("reinforce discounted_states", "reinforce episode_return", "online"),
    "reinforce episode_return one_episode",
]
# Maps each faulty case name to the expected fault kind.
FAULTY_CASES = {
    "ppo truncation_as_termination": "time limit",
    "ppo scale_rewards truncation_as_termination": "time limit",
    "ppo reset_observation": "reset observation",
    "ppo autoreset_step_trained": "reset observation",
    "ppo bootstrap_after_termination": "past the end",
    "ppo sum_crosses_truncation": "trace leak",
    "ppo dones_ignored": "episode leak",
    "ppo dones_late": "shifted flags",
    "ppo dones_inverted": "inverted flags",
    "ppo no_last_value": "rollout end",
    "ppo late_rewards": "rewards",
    "ppo centred_rewards": "rewards",
    "ppo clipped_rewards": "clipped rewards",
    "ppo scale_rewards clipped_rewards": "clipped rewards",
    "ppo current_value_as_next": "shifted values",
    "ppo decay_without_gamma": "decay",
    "ppo delta_without_gamma": "no discount",
    "ppo forward_sum": "forward",
    "ppo returns_as_advantages": "returns",
    "ppo advantage_as_target": "returns",
    "ppo standardised_target": "returns",
    "ppo reward_as_target": "returns",
    "ppo value_min_for_max": "clipping",
    "ppo value_clipped_around_zero": "clipping",
    "ppo box std_detached": "optimizer",
    "ppo value_broadcast": "broadcast",
    "ppo raw_advantages advantages_broadcast": "broadcast",
    "ppo advantages_not_shuffled": "misaligned",
    "ppo advantages_transposed": "misaligned",
    "ppo advantages_late": "misaligned",
    "ppo values_swapped": "shifted values",
    "ppo targets_not_shuffled": "misaligned",
    "ppo actions_not_shuffled": "action",
    "ppo old_not_shuffled": "ratio",
    "ppo negated_loss": "wrong sign",
    "ppo entropy_sign": "wrong sign",
    "ppo box entropy_sign": "wrong sign",
    "ppo no_clipping": "clipping",
    "ppo no_upper_bound": "clipping",
    "ppo max_for_min": "clipping",
    "ppo clipped_term_only": "clipping",
    "ppo min_before_advantage": "clipping",
    "ppo ratio_without_exp": "clipping",
    "ppo ratio_inverted": "ratio",
    "ppo no_ratio": "ratio",
    "ppo old_recomputed": "ratio",
    "ppo old_policy_stale": "ratio",
    "ppo dropout": "ratio",
    "ppo statistics_changed": "ratio",
    "ppo masks update_unmasked": "ratio",
    "ppo box tanh tanh_in_update_only": "ratio",
    "ppo box mean_over_dimensions": "ratio",
    "ppo box ratio_per_dimension": "ratio",
    "ppo multidiscrete ratio_per_dimension": "ratio",
    "ppo box clipped_action": "action",
    "ppo box manual_log_prob clipped_action": "ratio",
    "ppo greedy": "sampling",
    "ppo box greedy": "sampling",
    "ppo sampling_temperature": "sampling",
    "ppo double_softmax": "distribution",
    "ppo old_not_detached": "gradient",
    "ppo advantage_not_detached": "gradient",
    "ppo no_zero_grad": "optimizer",
    "ppo zero_grad_before_step": "optimizer",
    "ppo critic_not_optimized": "optimizer",
    "ppo box std_not_optimized": "optimizer",
    "ppo buffer_not_cleared": "stale data",
    "reinforce negated_loss": "wrong sign",
    "reinforce no_discount": "no discount",
    "reinforce reward_for_return": "no credit",
    "reinforce reversed": "reversed",
    "reinforce forward_sum": "forward",
    "reinforce episode_mean": "broadcast",
    "reinforce episode_standardised": "standardised",
    "reinforce one_episode episode_standardised": "standardised",
    "reinforce episode_length": "episode length",
    "reinforce probability_loss": "distribution",
    "online truncation_as_termination": "time limit",
    "online target_not_detached": "gradient",
}


def build_case(case_name):
    """A function of an env id, and the options of its check."""
    trainer, *switches = case_name.split()
    action_type = next(
        (space for space in ("box", "multidiscrete") if space in switches), "discrete"
    )
    return partial(TRAINERS[trainer], switches=set(switches)), {
        "gamma": GAMMA,
        "actions": action_type,
    }


if __name__ == "__main__":
    train_ppo(sys.argv[1], set(sys.argv[2:]))
