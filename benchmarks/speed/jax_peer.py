"""A policy gradient for MineGrid6x6, fully jitted in JAX, to time REINFORCE against.

It has the same network, optimizer, baseline, novelty bonus, advantage scaling and log barrier, and
also evaluates the network once per observation and update. XLA needs fixed shapes, so it steps 4
envs 5 times (REINFORCE's 2 episodes average 20 steps) and bootstraps at the end of the rollout.

Run as a script, it is the peer's whole process: import, compile, train one seed.
"""

from functools import partial

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

N_ENVS, ROLLOUT_LENGTH, HORIZON, GAMMA = 4, 5, 100, 0.99
MDP = gym.make("gym_minegrid:MineGrid6x6-v0").unwrapped.mdp
PICKUP = MDP.pickup[MDP.next_state]
NEXT_CELL, REWARD, TERMINATED, PICKUP_BIT = (
    # Each state-action pair has one outcome.
    jnp.asarray(table.reshape(MDP.n_states, MDP.n_actions))
    for table in (MDP.next_state, MDP.reward, MDP.terminated, (PICKUP >= 0) << PICKUP.clip(0))
)


def initialize_weights(seed):
    """Drawn by NumPy, since compiling JAX's generator for each shape would cost more."""
    rng = np.random.default_rng(seed)
    weights = [
        rng.uniform(-1, 1, shape).astype(np.float32) / inputs**0.5
        for inputs, outputs in ((MDP.n_states, 128), (128, 128), (128, 4))
        for shape in ((inputs, outputs), (outputs,))
    ]
    weights[0] *= 0.75 * MDP.n_states**0.5
    return weights


def compute_log_probs(weights):
    w1, b1, w2, b2, w3, b3 = weights
    return jax.nn.log_softmax(jax.nn.relu(jax.nn.relu(w1 + b1) @ w2 + b2) @ w3 + b3)


def step_envs(cumulative_probabilities, state, uniform_samples):
    cell, collected_bits, timestep = state
    action = (cumulative_probabilities[cell] <= uniform_samples[:, None]).sum(axis=1)
    pickup_bit = PICKUP_BIT[cell, action]
    reward = jnp.where(pickup_bit & ~collected_bits, MDP.pickup_reward, REWARD[cell, action])
    continuation_mask = ~TERMINATED[cell, action] & (timestep + 1 < HORIZON)
    state = (
        NEXT_CELL[cell, action] * continuation_mask,
        (collected_bits | pickup_bit) * continuation_mask,
        (timestep + 1) * continuation_mask,
    )
    return state, (cell, timestep, action, reward, continuation_mask, state[0])


def apply_update(carry, inputs):
    (
        weights,
        first_moments,
        second_moments,
        values,
        time_values,
        visit_counts,
        mean_square,
        state,
    ) = carry
    n_updates, uniform_samples = inputs
    log_probs, compute_vjp = jax.vjp(compute_log_probs, weights)
    pi = jnp.exp(log_probs)
    cumulative_probabilities = pi.cumsum(axis=1)[:, :3]
    state, rollout = jax.lax.scan(
        partial(step_envs, cumulative_probabilities), state, uniform_samples
    )
    cells, timesteps, actions, rewards, continuation_mask, next_cells = rollout
    batch_visit_counts = jnp.zeros_like(values).at[cells].add(1.0)
    visit_counts += batch_visit_counts
    rewards += continuation_mask * 125 / (1 + visit_counts[next_cells])
    ent_coef = 0.8 * jnp.exp(-0.5 * jnp.log1p(visit_counts[cells]).mean())

    def accumulate_return(next_return, step):
        return (step[0] + GAMMA * step[1] * next_return,) * 2

    returns = jax.lax.scan(
        accumulate_return, values[state[0]], (rewards, continuation_mask), reverse=True
    )[1]
    advantages = returns - values[cells] - time_values[timesteps]
    mean_square = 0.99 * mean_square + 0.01 * jnp.mean(advantages**2)
    advantage_scale = jnp.sqrt(mean_square / (1 - 0.99**n_updates)) + 1e-30
    advantage_sums = jnp.zeros_like(log_probs).at[cells, actions].add(advantages)
    values += 0.1 * advantage_sums.sum(axis=1) / jnp.maximum(batch_visit_counts, 1)
    time_values = time_values.at[timesteps].add(0.07 * (advantages - 0.05 * time_values[timesteps]))
    (gradient,) = compute_vjp(
        (-ent_coef * batch_visit_counts[:, None] / 4 - advantage_sums / advantage_scale) / 2
    )

    first_moments = [0.9 * m + 0.1 * g for m, g in zip(first_moments, gradient, strict=True)]
    second_moments = [
        0.999 * v + 0.001 * g * g for v, g in zip(second_moments, gradient, strict=True)
    ]
    step_size = 5e-3 * jax.lax.rsqrt(1 + n_updates / 400) / (1 - 0.9**n_updates)
    bias_correction = jax.lax.rsqrt(1 - 0.999**n_updates)
    weights = [
        w - step_size * m / (jnp.sqrt(v) * bias_correction + 1e-8)
        for w, m, v in zip(weights, first_moments, second_moments, strict=True)
    ]
    return (
        weights,
        first_moments,
        second_moments,
        values,
        time_values,
        visit_counts,
        mean_square,
        state,
    ), None


def train(weights, uniform_samples):
    """Return the policy [observation, action] after one update per row of `uniform_samples`."""
    update_counts = jnp.arange(1.0, len(uniform_samples) + 1)
    moments = [jnp.zeros_like(w) for w in weights]
    state_zeros, state = jnp.zeros(MDP.n_states), (jnp.zeros(N_ENVS, int),) * 3
    carry = weights, moments, moments, state_zeros, jnp.zeros(HORIZON), state_zeros, 0.0, state
    return jnp.exp(
        compute_log_probs(jax.lax.scan(apply_update, carry, (update_counts, uniform_samples))[0][0])
    )


train_one, train_many = jax.jit(train), jax.jit(jax.vmap(train))


def sample_inputs(seed, steps):
    shape = steps // (N_ENVS * ROLLOUT_LENGTH), ROLLOUT_LENGTH, N_ENVS
    return initialize_weights(seed), np.random.default_rng([seed, 1]).random(shape, np.float32)


def train_one_seed(seed, steps):
    return np.asarray(train_one(*sample_inputs(seed, steps)))


def train_vmapped(seeds, steps):
    stacked_inputs = jax.tree.map(
        lambda *parts: np.stack(parts), *(sample_inputs(s, steps) for s in seeds)
    )
    return np.asarray(train_many(*stacked_inputs))


if __name__ == "__main__":
    train_one_seed(0, 100_000)
