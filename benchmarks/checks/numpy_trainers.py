"""A small PPO, REINFORCE and DQN in NumPy, which only the probes can check.

Each value of `fault` enables one mistake.
"""

from functools import partial

import gymnasium as gym
import numpy as np


class Network:
    """One hidden layer, trained by Adam."""

    def __init__(self, input_size, output_size, rng, learning_rate, hidden_size=32, gain=1.0):
        self.weights = [
            rng.normal(0, input_size**-0.5, (input_size, hidden_size)),
            np.zeros(hidden_size),
            rng.normal(0, gain * hidden_size**-0.5, (hidden_size, output_size)),
            np.zeros(output_size),
        ]
        self.learning_rate, self.update_count = learning_rate, 0
        self.moments = [np.zeros((2, *weight.shape)) for weight in self.weights]

    def __call__(self, features, weights=None):
        w1, b1, w2, b2 = weights or self.weights
        return np.tanh(features @ w1 + b1) @ w2 + b2

    def apply_gradient(self, features, output_gradient):
        w1, b1, w2, _ = self.weights
        activations = np.tanh(features @ w1 + b1)
        hidden_gradient = output_gradient @ w2.T * (1 - activations**2)
        gradients = (
            features.T @ hidden_gradient,
            hidden_gradient.sum(0),
            activations.T @ output_gradient,
            output_gradient.sum(0),
        )
        self.update_count += 1
        learning_rate = (
            self.learning_rate
            * np.sqrt(1 - 0.999**self.update_count)
            / (1 - 0.9**self.update_count)
        )
        for weight, (m, v), gradient in zip(self.weights, self.moments, gradients, strict=True):
            m += 0.1 * (gradient - m)
            v += 0.001 * (gradient**2 - v)
            weight -= learning_rate * m / (np.sqrt(v) + 1e-8)


def softmax(logits):
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


class Agent:
    """:param env: an env id, or a function that makes an env
    :param options: for `gymnasium.vector`: `workers` is a start method, `autoreset` a mode
    """

    def __init__(self, env, gamma=0.9, fault=None, seed=0, learning_rate=3e-3, n_envs=8, **options):
        self.gamma, self.fault, self.seed, self.learning_rate = gamma, fault, seed, learning_rate
        self.rng, self.options = np.random.default_rng(seed), options
        self.autoreset = options.get("autoreset", "SameStep")
        if fault == "autoreset_step_trained_on":
            self.autoreset = "NextStep"
        env_factory = partial(gym.make, env) if isinstance(env, str) else env
        vector_class = gym.vector.SyncVectorEnv
        if "workers" in options:
            vector_class = partial(gym.vector.AsyncVectorEnv, context=options["workers"])
        self.envs = vector_class([env_factory] * n_envs, autoreset_mode=self.autoreset)
        self.input_size = gym.spaces.flatdim(self.envs.single_observation_space)
        self.n_actions = int(self.envs.single_action_space.n)
        self.actor = Network(self.input_size, self.n_actions, self.rng, learning_rate, gain=0.01)
        self.critic = Network(
            self.input_size, 1, self.rng, options.get("critic_learning_rate", learning_rate)
        )

    def encode_observations(self, observations):
        observations = np.asarray(observations)
        return np.eye(self.input_size)[observations] if observations.ndim == 1 else observations

    def compute_values(self, features):
        return self.critic(features)[..., 0]

    def compute_policy(self, features):
        return softmax(self.actor(features))

    def sample_actions(self, features):
        cdf = self.compute_policy(features).cumsum(1)[:, :-1]
        return (self.rng.random((len(features), 1)) > cdf).sum(1)

    def generate_steps(self, select_actions):
        """Yield (features, actions, rewards, final features, terminated, truncated, is_valid)."""
        features = self.encode_observations(self.envs.reset(seed=1000 * self.seed)[0])
        is_valid = np.ones(len(features), bool)
        while True:
            actions = select_actions(features)
            observations, rewards, terminated, truncated, info = self.envs.step(actions)
            next_features, done = self.encode_observations(observations), terminated | truncated
            final_features = next_features.copy()
            if self.autoreset == "SameStep" and done.any():
                final_features[done] = self.encode_observations(list(info["final_obs"][done]))
            if self.autoreset == "Disabled" and done.any():
                next_features = self.encode_observations(
                    self.envs.reset(options={"reset_mask": done})[0]
                )
            if self.fault == "reset_observation_as_final":
                final_features = next_features
            if self.fault == "rewards_clipped":
                rewards = rewards.clip(-1, 1)
            yield features, actions, rewards, final_features, terminated, truncated, is_valid
            features = next_features
            if self.autoreset == "NextStep" and self.fault != "autoreset_step_trained_on":
                is_valid = ~done

    def update_actor(self, features, actions, weights, entropy_coefficient):
        """Descend Σ weight·log π(action), less the entropy bonus."""
        policy = self.compute_policy(features)
        gradient = weights[:, None] * (np.eye(self.n_actions)[actions] - policy)
        log_policy = np.log(policy + 1e-12)
        centred_log_policy = log_policy - (policy * log_policy).sum(1, keepdims=True)
        self.actor.apply_gradient(
            features, (gradient + entropy_coefficient * policy * centred_log_policy) / len(features)
        )

    def update_critic(self, features, targets):
        self.critic.apply_gradient(
            features, (self.compute_values(features) - targets)[:, None] / len(features)
        )


def compute_advantages(
    fault, rewards, values, next_values, terminated, truncated, gamma, gae_lambda
):
    terminated, done = terminated.astype(bool), np.logical_or(terminated, truncated)
    if fault == "time_limit_as_end":
        terminated = done
    if fault == "bootstrap_after_termination":
        terminated = np.zeros_like(done)
    if fault == "sum_runs_past_truncation":
        done = terminated
    if fault == "dones_ignored":
        next_values = np.concatenate([values[1:], next_values[-1:]])
        terminated = done = np.zeros_like(done)
    if fault == "done_one_step_late":
        terminated, done = (np.concatenate([done[:1] & False, f[:-1]]) for f in (terminated, done))
    if fault == "done_for_not_done":
        terminated, done = ~terminated, ~done
    if fault == "no_bootstrap_at_rollout_end":
        next_values = np.concatenate([next_values[:-1], next_values[-1:] * done[-1]])
    decay = gae_lambda if fault == "lambda_for_gamma_lambda" else gamma * gae_lambda
    deltas = rewards + gamma * next_values * ~terminated - values
    advantages, running_advantage = np.zeros_like(deltas), 0.0
    for step in range(len(deltas))[:: 1 if fault == "gae_run_forward" else -1]:
        running_advantage = advantages[step] = (
            deltas[step] + decay * running_advantage * ~done[step]
        )
    return advantages


def compute_clipped_loss(
    fault, log_probs, old_log_probs, advantages, clip_range, entropy=0, ent_coef=0
):
    """Return the PPO loss of each sample."""
    ratio = np.exp(log_probs - old_log_probs)
    if fault == "ratio_inverted":
        ratio = 1 / ratio
    if fault == "advantages_broadcast":
        advantages = advantages[:, None]
    clipped_ratio = ratio if fault == "no_clipping" else ratio.clip(1 - clip_range, 1 + clip_range)
    combine_objectives = np.maximum if fault == "max_for_min" else np.minimum
    objective = np.atleast_2d(
        combine_objectives(ratio * advantages, clipped_ratio * advantages)
    ).mean(0)
    entropy_bonus = ent_coef * entropy * (-1 if fault == "entropy_sign" else 1)
    return (objective if fault == "loss_sign" else -objective) - entropy_bonus


class PPO(Agent):
    def learn(self, total_steps):
        fault, step_iterator = self.fault, self.generate_steps(self.sample_actions)
        gae_lambda, entropy_coefficient = (
            self.options.get("gae_lambda", 0.95),
            self.options.get("entropy", 0.01),
        )
        # `entropy_coefficient` is -∂ loss / ∂ entropy.
        entropy_coefficient = -compute_clipped_loss(
            fault, *np.zeros((3, 1)), 0.2, 1, entropy_coefficient
        ).item()
        for _ in range(max(1, total_steps // 512)):
            rollout = [next(step_iterator) for _ in range(512 // self.envs.num_envs)]
            features, actions, rewards, final_features, *flags, is_valid = map(
                np.array, zip(*rollout, strict=True)
            )
            values = self.compute_values(features)
            advantages = compute_advantages(
                fault,
                rewards,
                values,
                self.compute_values(final_features),
                *flags,
                self.gamma,
                gae_lambda,
            )
            returns = (advantages + values)[is_valid]
            features, actions, advantages = (
                features[is_valid],
                actions[is_valid],
                advantages[is_valid],
            )
            old_log_probs = self.compute_log_probs(features, actions)
            for _ in range(4):
                permutation = self.rng.permutation(len(features))
                for batch in np.array_split(permutation, 4):
                    batch_advantages = advantages[batch]
                    if fault == "advantages_not_shuffled":
                        batch_advantages = advantages[: len(batch)]
                    batch_advantages = (batch_advantages - batch_advantages.mean()) / (
                        batch_advantages.std() + 1e-8
                    )
                    new_log_probs = self.compute_log_probs(features[batch], actions[batch])
                    reference_log_probs = (
                        new_log_probs
                        if fault == "old_log_probs_recomputed"
                        else old_log_probs[batch]
                    )
                    upper_loss, lower_loss = (
                        compute_clipped_loss(
                            fault,
                            new_log_probs + perturbation,
                            reference_log_probs,
                            batch_advantages,
                            0.2,
                        )
                        for perturbation in (1e-6, -1e-6)
                    )
                    self.update_actor(
                        features[batch],
                        actions[batch],
                        (upper_loss - lower_loss) / 2e-6,
                        entropy_coefficient,
                    )
                    self.update_critic(features[batch], returns[batch])
        return self

    def compute_log_probs(self, features, actions):
        return np.log(self.compute_policy(features)[np.arange(len(features)), actions] + 1e-12)


def compute_returns(fault, episodes, gamma):
    """Return the weights of the log-probabilities, for each episode's rewards."""
    gamma = {"no_discount": 1.0, "reward_for_return": 0.0}.get(fault, gamma)
    weights, running_return = [], 0.0
    for rewards in reversed(episodes):
        running_return *= fault == "returns_cross_episodes"
        returns = np.zeros(len(rewards))
        for step in reversed(range(len(rewards))):
            running_return = returns[step] = rewards[step] + gamma * running_return
        if fault == "returns_left_reversed":
            returns = returns[::-1]
        if fault == "standardised_within_episode":
            returns = (returns - returns.mean()) / (returns.std() + 1e-8)
        if fault == "divided_by_length":
            returns = returns / len(returns)
        if fault == "log_probs_averaged_first":
            returns = np.full_like(returns, returns.mean())
        weights.append(-returns if fault == "loss_sign" else returns)
    return weights[::-1]


class REINFORCE(Agent):
    """Uses Monte Carlo returns, so truncation is intentionally treated as termination."""

    def __init__(self, env, gamma=0.9, fault=None, seed=0, learning_rate=1e-2, **options):
        super().__init__(env, gamma, fault, seed, learning_rate, **options | {"n_envs": 1})

    def learn(self, total_steps):
        env, entropy_coefficient = self.envs.envs[0], self.options.get("entropy", 0.02)
        env.reset(seed=1000 * self.seed)
        while total_steps > 0:
            observations, actions, episodes, cdf_cache = [], [], [], {}
            for _ in range(64):
                (observation, _), done = env.reset(), False
                episodes.append([])
                while not done:
                    if (key := np.asarray(observation).tobytes()) not in cdf_cache:
                        cdf_cache[key] = self.compute_policy(
                            self.encode_observations([observation])
                        )[0].cumsum()[:-1]
                    observations.append(observation)
                    actions.append(int(cdf_cache[key].searchsorted(self.rng.random())))
                    observation, reward, terminated, truncated, _ = env.step(actions[-1])
                    episodes[-1].append(reward)
                    done = terminated or truncated
            features = self.encode_observations(observations)
            returns = np.concatenate(compute_returns(self.fault, episodes, self.gamma))
            baseline = self.compute_values(features) if self.options.get("baseline", True) else 0
            self.update_actor(features, np.array(actions), baseline - returns, entropy_coefficient)
            self.update_critic(features, returns)
            total_steps -= len(features)
        return self


class DQN(Agent):
    def compute_values(self, features):
        return self.actor(features).max(-1)

    def compute_policy(self, features):
        return np.eye(self.n_actions)[self.actor(features).argmax(-1)]

    def learn(self, total_steps):
        fault, n_envs, rng = self.fault, self.envs.num_envs, self.rng
        min_epsilon, target_period = (
            self.options.get("epsilon", 0.1),
            self.options.get("target_period", 500),
        )

        def select_actions(features):
            should_explore = rng.random(len(features)) < max(
                min_epsilon, 1 - timestep / (0.2 * total_steps)
            )
            random_actions = rng.integers(self.n_actions, size=len(features))
            return np.where(should_explore, random_actions, self.actor(features).argmax(1))

        step_iterator, replay_buffer, buffer_size = self.generate_steps(select_actions), [], 0
        target_weights = [weight.copy() for weight in self.actor.weights]
        for timestep in range(0, total_steps, n_envs):
            *step, is_valid = next(step_iterator)
            replay_buffer = replay_buffer or [
                np.zeros((total_steps + n_envs, *p.shape[1:]), p.dtype) for p in step
            ]
            for buffer_array, field_values in zip(replay_buffer, step, strict=True):
                buffer_array[buffer_size : buffer_size + is_valid.sum()] = field_values[is_valid]
            buffer_size += is_valid.sum()
            if timestep % target_period < n_envs and fault != "target_never_updated":
                target_weights = [weight.copy() for weight in self.actor.weights]
            if timestep % (2 * n_envs) == 0:
                batch = rng.integers(buffer_size, size=64)
                self.update_q_network(
                    target_weights, *(buffer_array[batch] for buffer_array in replay_buffer)
                )
        return self

    def update_q_network(
        self, target_weights, features, actions, rewards, final_features, terminated, truncated
    ):
        fault, row_indices = self.fault, np.arange(len(features))
        next_q = self.actor(final_features, target_weights)
        next_values = next_q.min(1) if fault == "min_for_max" else next_q.max(1)
        if fault == "next_value_of_same_action":
            next_values = next_q[row_indices, actions]
        is_terminal = terminated | truncated if fault == "time_limit_as_end" else terminated
        if fault == "bootstrap_after_termination":
            is_terminal = np.zeros_like(is_terminal)
        targets = (
            rewards + (1.0 if fault == "no_discount" else self.gamma) * next_values * ~is_terminal
        )
        # Broadcasting Q-values [N] against `targets` [N, 1] gives the gradient of `targets.mean()`.
        if fault == "targets_broadcast":
            targets = targets.mean()
        td_errors = self.actor(features)[row_indices, actions] - targets
        self.actor.apply_gradient(
            features, np.eye(self.n_actions)[actions] * td_errors[:, None] / len(features)
        )


TRAINERS = {"ppo": PPO, "reinforce": REINFORCE, "dqn": DQN}


def train(trainer, env, steps=50_000, **settings):
    agent = TRAINERS[trainer](env, **settings)
    try:
        return agent.learn(steps)
    finally:
        agent.envs.close()
