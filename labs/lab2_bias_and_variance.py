# %% [markdown]
# # Lab 2: Bias and variance
#
# REINFORCE updates the policy with an *estimate* $\hat g$ of the gradient $\nabla J$, computed from
# a batch of episodes. Its error has two components: **bias**, the difference between its mean and
# the true gradient, and **variance**, its dispersion about its mean. The mean squared error
# decomposes as
#
# $$\mathbb{E} \lVert \hat g - \nabla J \rVert^2
# = \underbrace{\lVert \mathbb{E} \hat g - \nabla J \rVert^2}_{\text{bias}^2}
# + \underbrace{\mathbb{E} \lVert \hat g - \mathbb{E} \hat g \rVert^2}_{\text{variance}}.$$
#
# A larger batch reduces the variance, but not the bias. The bias is usually unobservable, since
# $\nabla J$ is unknown. In these small environments a solver computes $\nabla J$ exactly, so you
# will measure the bias and variance of four common techniques: the factor $\gamma^t$, a baseline, a
# critic, and importance sampling. You will then implement the natural gradient, and reproduce two
# textbook figures.
#
# The lab takes about an hour, and requires lab 1. Replace each placeholder and run its cell to
# grade it, and answer each question in two or three sentences.

# %%
import math
import random

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from marking.lab2 import marks

from gym_minegrid import exact

# %% tags=["parameters"]
BATCH_COUNT = 1000  # batches of 8 episodes per estimator measurement
RUN_COUNT = 100  # independent runs per curve in part 6

# %% [markdown]
# ## 1. The factor $\gamma^t$
#
# The environment is the corridor of lab 1: initial state s2, reward 0.4 at s0 and 1 at s6, and
# $\gamma = 0.9$. The policy is a tabular softmax, so a gradient is an array [state, action]. Parts
# 1 to 4 keep the policy fixed, and compare estimators of its gradient.
#
# Every estimator in this lab has one form, and only the weights $w_t$ differ:
#
# $$\hat g = \frac{1}{N} \sum_{\text{episodes}} \sum_t w_t \, \nabla \log \pi(a_t \mid s_t).$$
#
# `make_estimator` builds such an estimator from a weight function. An `episode` has the arrays
# `observations`, `actions` and `rewards`. `exact.check_gradient` evaluates the estimator on many
# batches of $N = 8$ episodes, and compares its mean with $\nabla J$.

# %%
corridor_env = gym.make("Corridor7-v0")
GAMMA = 0.9
POLICY = np.tile([0.3, 0.7], (7, 1))  # π(right) = 0.7 in every state
evaluation = exact.evaluate(corridor_env, POLICY)


def sum_discounted(terms, decay):
    """For each t, terms[t] + decay·terms[t+1] + decay²·terms[t+2] + ..."""
    return np.convolve(terms[::-1], decay ** np.arange(len(terms)))[: len(terms)][::-1]


def compute_gradient(episodes, weights, policy):
    """Return the gradient estimate, given an array of `weights` for each episode."""
    weight_sums = np.zeros_like(policy)
    for episode, episode_weights in zip(episodes, weights, strict=True):
        np.add.at(weight_sums, (episode.observations, episode.actions), episode_weights)
    # For a softmax, ∇log π(a|s) is 1 at a's logit, minus π at every logit of that state.
    return (weight_sums - policy * weight_sums.sum(axis=1, keepdims=True)) / len(episodes)


def make_estimator(get_weights):
    return lambda episodes, policy: compute_gradient(episodes, map(get_weights, episodes), policy)


def measure_estimator(estimate, **options):
    return exact.check_gradient(corridor_env, estimate, POLICY, batches=BATCH_COUNT, **options)


def compute_return_weights(episode):
    return sum_discounted(episode.rewards, GAMMA)  # w_t = G_t


no_gamma_t_result = measure_estimator(make_estimator(compute_return_weights))
print(no_gamma_t_result)

# %% [markdown]
# The estimator of lab 1 is biased, and the checker identifies the cause. $J$ weights the reward at
# step $k$ by $\gamma^k$, whereas $G_t$ discounts from step $t$ and weights it by $\gamma^{k-t}$.
#
# ### Exercise 2.1: an unbiased estimator
#
# Return weights that correct this bias, as an array with an entry for each step.


# %%
def compute_unbiased_weights(episode):
    # BEGIN SOLUTION
    return GAMMA ** np.arange(len(episode.rewards)) * sum_discounted(episode.rewards, GAMMA)
    # END SOLUTION


marks.check("2.1", make_estimator(compute_unbiased_weights))

# %%
unbiased_result = measure_estimator(make_estimator(compute_unbiased_weights))
states = np.arange(1, 6)
figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
for bar_offset, result, label in (
    (-0.2, no_gamma_t_result, "mean with $w_t = G_t$"),
    (0.2, unbiased_result, "your mean"),
):
    axes.bar(states + bar_offset, result.mean[states, 1], 0.4, label=label)
axes.hlines(
    evaluation.gradient[states, 1], states - 0.45, states + 0.45, "black", label="exact gradient"
)
axes.set(xlabel="state", ylabel="gradient for the logit of right", xticks=states)
figure.legend(loc="outside right center")
plt.show()

# %% [markdown]
# **Question A.** The bias is not a constant factor across states. Compare s2 with s5, and explain
# the difference. Why do most implementations nevertheless omit $\gamma^t$? Consider step 500 with
# $\gamma = 0.99$.

# %% [markdown] tags=["answer"]
# *Answer.* Without $\gamma^t$, late steps are overweighted. The initial state is s2, and s5 is at
# least three steps away, so the gradient at s5 is overestimated by the larger factor. With
# $\gamma^t$, step 500 has a weight below 1%, so late steps would contribute almost no gradient. In
# practice the objective is usually undiscounted, and $\gamma$ serves to reduce variance.

# %% [markdown]
# ## 2. Baselines
#
# Subtract a baseline $b$ from the weight: $w_t = \gamma^t G_t - b$. If $b$ is independent of the
# action $a_t$, the estimator's mean is unchanged, because the action probabilities sum to 1:
#
# $$\sum_a \pi(a \mid s) \, b \, \nabla \log \pi(a \mid s) = b \, \nabla \sum_a \pi(a \mid s)
# = b \, \nabla 1 = 0.$$
#
# The variance, however, can decrease substantially. A common choice of $b$ is the batch's mean
# return:


# %%
def make_baseline_estimator(get_baselines):
    """`get_baselines` is given each episode's G_0, and returns each episode's b."""

    def estimate(episodes, policy):
        weights = [compute_unbiased_weights(episode) for episode in episodes]
        baselines = get_baselines(np.array([w[0] for w in weights]))  # w_0 is G_0
        return compute_gradient(
            episodes, [w - b for w, b in zip(weights, baselines, strict=True)], policy
        )

    return estimate


def compute_batch_mean(total_rewards):
    return np.full(len(total_rewards), total_rewards.mean())


batch_mean_result = measure_estimator(make_baseline_estimator(compute_batch_mean))
print(batch_mean_result)

# %% [markdown]
# The estimator's mean is about 7/8 of the gradient. The episode's own return has weight 1/8 in the
# baseline and *does* depend on its actions, so 1/8 of the gradient is subtracted.
#
# ### Exercise 2.2: leave one out
#
# For each episode, return the mean of the *other* episodes' returns. This is the baseline of RLOO,
# a method for training language models.


# %%
def compute_leave_one_out_baselines(total_rewards):
    # BEGIN SOLUTION
    return (total_rewards.sum() - total_rewards) / (len(total_rewards) - 1)
    # END SOLUTION


marks.check("2.2", compute_leave_one_out_baselines, make_baseline_estimator)

# %% [markdown]
# The next cell measures the variance reduction. It also evaluates $b = \gamma^t V(s_t)$, where the
# *state value* $V(s)$ is the expected return from state $s$, and a constant baseline that exceeds
# every return.


# %%
def compute_advantage_weights(episode):
    advantages = sum_discounted(episode.rewards, GAMMA) - evaluation.values[episode.observations]
    return GAMMA ** np.arange(len(advantages)) * advantages


results_by_baseline = {
    "none": unbiased_result,
    "leave one out": measure_estimator(make_baseline_estimator(compute_leave_one_out_baselines)),
    "V(s)": measure_estimator(make_estimator(compute_advantage_weights)),
    "always 2": measure_estimator(
        make_baseline_estimator(lambda total_rewards: np.full(len(total_rewards), 2.0))
    ),
}
print(f"{'baseline':15}{'verdict':14}variance relative to no baseline")
for name, result in results_by_baseline.items():
    print(f"{name:15}{result.verdict:14}{result.variance / unbiased_result.variance:.2f}")

# %% [markdown]
# **Question B.** A constant baseline of 2 is also unbiased. How does it affect the weights, and
# where did the same problem occur in lab 1?

# %% [markdown] tags=["answer"]
# *Answer.* Every weight becomes large and negative, so every sampled action loses probability, and
# these updates cancel only in expectation. This increases the variance. The same occurs on MineGrid
# without a baseline, where almost every return is close to −100 regardless of the action.

# %% [markdown]
# ## 3. A critic, and $\lambda$
#
# A *critic* is a learned estimate $V(s)$ of the state value. As a baseline, it introduces no bias.
# It can also replace the remainder of the return, which is called *bootstrapping*. The
# *temporal-difference (TD) error*
#
# $$\delta_t = r_t + \gamma V(s_{t+1}) - V(s_t)$$
#
# evaluates an action from one sampled reward and the critic's estimate of the later rewards. This
# removes the variance of later steps, but the critic's error introduces bias. *Generalised
# advantage estimation* (GAE) controls this trade-off with a parameter $\lambda$:
#
# $$A_t = \delta_t + \gamma \lambda \, \delta_{t+1} + (\gamma \lambda)^2 \, \delta_{t+2} + \dots$$
#
# At $\lambda = 0$ that is $\delta_t$. At $\lambda = 1$ all the later values cancel, and it is
# $G_t - V(s_t)$.
#
# ### Exercise 2.3: GAE for one episode
#
# `values` has one more entry than `rewards`: the last is the value after the final step. Use
# `sum_discounted` for the sum over TD errors.


# %%
def gae(rewards, values, gamma, lam):
    """Return the advantages [A_0, A_1, ...]."""
    # BEGIN SOLUTION
    td_errors = rewards + gamma * values[1:] - values[:-1]
    return sum_discounted(td_errors, gamma * lam)
    # END SOLUTION


marks.check("2.3", gae)

# %% [markdown]
# A learned critic is usually stale, because the policy changes during training. To model this, our
# critic has the values of an earlier policy, with $\pi(\text{right}) = 0.5$. We measure each
# $\lambda$ once. The variance of a mean of $N$ episodes is proportional to $1 / N$, which gives the
# error for any batch size.

# %%
stale_values = exact.evaluate(corridor_env, np.full((7, 2), 0.5)).values


def make_gae_estimator(critic, lam):
    def compute_weights(episode):
        values = np.append(critic[episode.observations], 0)  # the value after the last step is 0
        return GAMMA ** np.arange(len(values) - 1) * gae(episode.rewards, values, GAMMA, lam)

    return make_estimator(compute_weights)


lambdas = np.linspace(0, 1, 11)
results = [measure_estimator(make_gae_estimator(stale_values, lam)) for lam in lambdas]
squared_bias = np.array([np.sum(result.bias**2) for result in results])
episode_variance = np.array([8 * result.variance for result in results])

figure, panels = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
best_lambda = {}
for batch_size, panel in zip([4, 64], panels, strict=True):
    mean_squared_error = squared_bias + episode_variance / batch_size
    best_lambda[batch_size] = lambdas[mean_squared_error.argmin()]
    panel.plot(lambdas, squared_bias, "--", label="bias²")
    panel.plot(lambdas, episode_variance / batch_size, ":", label="variance")
    panel.plot(lambdas, mean_squared_error, "o-", color="black", label="mean squared error")
    panel.set(
        title=f"{batch_size} episodes: least error at λ = {best_lambda[batch_size]:.1f}", xlabel="λ"
    )
panels[0].set_ylabel("squared error")
figure.legend(*panel.get_legend_handles_labels(), loc="outside right center")
plt.show()

# %% [markdown]
# **Question C.** Why is the bias 0 at $\lambda = 1$, regardless of the critic's error? Why does the
# optimal $\lambda$ depend on the batch size?

# %% [markdown] tags=["answer"]
# *Answer.* At $\lambda = 1$ the critic appears only as the baseline $V(s_t)$, which does not change
# the mean. A larger batch reduces the variance but not the bias, so bootstrapping has less benefit,
# and the optimal $\lambda$ approaches 1.

# %% [markdown]
# ## 4. Off-policy estimation
#
# Sampling is expensive, so it is useful to reuse episodes after a policy update. However, they were
# sampled from an earlier policy $\mu$, the *behaviour* policy, so their mean is a biased estimate
# for $\pi$. *Importance sampling* corrects this by weighting each episode $\tau$ by the ratio of
# its probabilities under $\pi$ and $\mu$:
#
# $$\mathbb{E}_\pi [f(\tau)] = \sum_\tau p_\mu(\tau) \, \frac{p_\pi(\tau)}{p_\mu(\tau)} \, f(\tau)
# = \mathbb{E}_\mu \Big[ \frac{p_\pi(\tau)}{p_\mu(\tau)} \, f(\tau) \Big].$$
#
# ### Exercise 2.4: the importance ratio
#
# Return the scalar $p_\pi(\tau) / p_\mu(\tau)$. The transition probabilities cancel, so the ratio
# depends only on the two policy arrays [state, action], and the episode's states and actions.


# %%
def compute_episode_ratio(episode, policy, behaviour_policy):
    # BEGIN SOLUTION
    indices = episode.observations, episode.actions
    return np.prod(policy[indices] / behaviour_policy[indices])
    # END SOLUTION


def make_off_policy_estimator(compute_correction, behaviour_policy):
    def estimate(episodes, policy):
        weights = [
            compute_correction(e, policy, behaviour_policy) * compute_unbiased_weights(e)
            for e in episodes
        ]
        return compute_gradient(episodes, weights, policy)

    return estimate


marks.check("2.4", make_off_policy_estimator, compute_episode_ratio)

# %% [markdown]
# PPO, the subject of lab 3, approximates this correction with a per-step ratio. The next cell
# compares the corrections as $\mu$ diverges from $\pi$.


# %%
def compute_step_ratios(episode, policy, behaviour_policy):
    return (policy / behaviour_policy)[episode.observations, episode.actions]


corrections = {
    "none": lambda *_: 1,
    "each step's": compute_step_ratios,
    "the episode's": compute_episode_ratio,
}
probabilities = [0.7, 0.6, 0.5, 0.4, 0.3]
figure, (bias_axes, variance_axes) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
results_by_correction = {}
for (name, compute_correction), line_style in zip(
    corrections.items(), ["s:", "^--", "o-"], strict=True
):
    behaviour_policies = [
        np.tile([1 - probability, probability], (7, 1)) for probability in probabilities
    ]
    results = [
        measure_estimator(make_off_policy_estimator(compute_correction, mu), behaviour=mu)
        for mu in behaviour_policies
    ]
    bias_axes.plot(
        probabilities, [np.linalg.norm(result.bias) for result in results], line_style, label=name
    )
    variance_axes.semilogy(probabilities, [result.variance for result in results], line_style)
    results_by_correction[name] = results
for panel, label in (bias_axes, "norm of the bias"), (variance_axes, "variance"):
    panel.set(xlabel="μ(right), where π(right) = 0.7", ylabel=label, xticks=probabilities)
    panel.invert_xaxis()
figure.legend(loc="outside right center", title="ratio")
plt.show()

# %% [markdown]
# **Question D.** What is the disadvantage of the exact correction, and how does it scale to
# episodes of 1,000 steps? When is the per-step approximation accurate?

# %% [markdown] tags=["answer"]
# *Answer.* High variance. A product of ratios is near 0 for most episodes and very large for a few,
# and its variance grows exponentially with the episode length, so it is impractical for 1,000
# steps. The per-step ratio has much lower variance, but its bias grows with the divergence between
# $\mu$ and $\pi$. It is accurate while that divergence is small, which is the purpose of PPO's
# clipping.

# %% [markdown]
# ## 5. The natural gradient
#
# Convergence can be slow even with the exact gradient. For a tabular softmax policy,
#
# $$\frac{\partial J}{\partial z(s, a)} = d(s) \; \pi(a \mid s) \; A(s, a),$$
#
# where $d(s)$ is the discounted visitation count of $s$, and the *advantage* $A(s, a)$ is the
# action value minus the state value. An action with a positive advantage therefore has a near-zero
# gradient if its state is rarely visited or its probability is low.
#
# The *natural gradient* is the direction of steepest ascent when step size is measured by the
# change in the policy's distribution (KL divergence) instead of the change in the logits. It is the
# solution $x$ of $F x = \nabla J$, where $F$ is the Fisher information matrix. For a tabular
# softmax policy, $x(s, a) = A(s, a)$.
#
# ### Exercise 2.5: the natural gradient
#
# Solve the formula for $A$. `gradient` and `policy` are [state, action], and `visitation_counts`
# is $d$, as [state]. The terminal states s0 and s6 have $d = 0$; return 0 for them.


# %%
def compute_natural_gradient(gradient, visitation_counts, policy):
    # BEGIN SOLUTION
    occupancy = visitation_counts[:, None] * policy
    return np.divide(gradient, occupancy, out=np.zeros_like(gradient), where=occupancy > 0)
    # END SOLUTION


marks.check("2.5", compute_natural_gradient)

# %% [markdown]
# In lab 1 some runs converged to the suboptimal terminal state s0. The next cell initialises the
# policy with $\pi(\text{left}) = 0.9$, and runs exact gradient ascent, without sampling.


# %%
def run_gradient_ascent(use_natural_gradient, alpha, update_count=200):
    """Return the exact value before each update."""
    logits, values = np.log(np.tile([0.9, 0.1], (7, 1))), []
    for _ in range(update_count):
        policy = np.exp(logits - logits.max(axis=1, keepdims=True))
        policy /= policy.sum(axis=1, keepdims=True)
        result = exact.evaluate(corridor_env, policy)
        values.append(result.value)
        ascent_direction = result.gradient
        if use_natural_gradient:
            ascent_direction = compute_natural_gradient(
                ascent_direction, result.discounted_visitation, policy
            )
        logits = logits + alpha * ascent_direction
    return values


ascent_curves = {
    "natural, α = 1": run_gradient_ascent(True, 1),
    "vanilla, α = 1": run_gradient_ascent(False, 1),
    "vanilla, α = 100": run_gradient_ascent(False, 100),
}
figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
for (name, values), line_style in zip(ascent_curves.items(), ["-", "--", ":"], strict=True):
    axes.plot(values, line_style, label=name)
axes.set(xlabel="update", ylabel="exact value J")
figure.legend(loc="outside right center")
plt.show()

# %% [markdown]
# **Question E.** Why does vanilla gradient ascent plateau at 0.36, even with 100 times the step
# size? Why is the natural gradient harder to estimate from sampled episodes?

# %% [markdown] tags=["answer"]
# *Answer.* In s2, right has a positive advantage only after the policy selects right in s3 to s5.
# These states are rarely visited, so their gradient is near 0, and a large step first increases the
# probability of left in s2. The natural gradient divides by the visitation count, so their updates
# do not vanish. However, a sample contains no information about unvisited states, and division by a
# small count amplifies sampling noise.

# %% [markdown]
# ## 6. Two figures from the textbook
#
# Does lower variance accelerate convergence? Figures 13.1 and 13.2 of Sutton and Barto's
# *Reinforcement Learning: An Introduction* (second edition) test this in the *short corridor*.
#
# Three states precede a terminal state on the right, each reward is −1, and $\gamma = 1$. In the
# middle state the effects of the actions are reversed. All three states have the same observation,
# so the policy has one parameter, $\pi(\text{right}) = \sigma(\theta)$. A deterministic policy
# never reaches the terminal state, and its episodes are truncated after 1,000 steps. The optimal
# policy is stochastic:

# %%
short_corridor_env = gym.make("ShortCorridor-v0")
*_, best_policy = exact.ascend(short_corridor_env)
best_value = exact.evaluate(short_corridor_env, best_policy).value
print(f"The optimal policy has π(right) = {best_policy[0, 1]:.2f} and J = {best_value:.1f}.")

# %% [markdown]
# ### Exercise 2.6: REINFORCE with a learned baseline
#
# The baseline is also a scalar, $w$. After an episode of $T$ steps, the algorithm applies this
# update for $t = 0, 1, \dots, T - 1$, in order:
#
# $$\delta = G_t - w, \qquad w \leftarrow w + \alpha_w \, \delta, \qquad
# \theta \leftarrow \theta + \alpha \, \delta \, \nabla \log \pi(a_t).$$
#
# $\nabla \log \pi$ is as in lab 1, evaluated at the current $\theta$. Every reward is −1, so $t$
# and $T$ determine $G_t$. This function processes about ten million steps: use a Python loop and
# `compute_sigmoid` below, since NumPy has a high overhead on scalars.


# %%
def compute_sigmoid(theta):
    return 0.5 + 0.5 * math.tanh(theta / 2)  # equal to 1 / (1 + e^-θ), but it cannot overflow


def update_parameters(theta, w, actions, alpha, alpha_w):
    """Return θ and w after one episode. Each entry of `actions` is 0 (left) or 1 (right)."""
    # BEGIN SOLUTION
    for t, action in enumerate(actions):
        delta = -(len(actions) - t) - w
        w += alpha_w * delta
        theta += alpha * delta * (action - compute_sigmoid(theta))
    return theta, w
    # END SOLUTION


marks.check("2.6", update_parameters)

# %% [markdown]
# With $\alpha_w = 0$ the baseline remains 0, which gives vanilla REINFORCE. We use the textbook's
# step sizes. Its policy has one parameter per action, and our $\theta$ is their difference, so the
# equivalent step size is `2 * alpha`. Each run is initialised with $\pi(\text{right}) = 0.05$.
#
# Occasionally, the update from one very long episode saturates the policy, and no later episode
# reaches the terminal state. Such a run has *diverged*: its return remains −1,000, which lowers the
# mean of 100 runs by 10. The dotted lines exclude diverged runs. The seeds were selected so that
# runs diverge only with the largest step size of vanilla REINFORCE. With another `FIRST_SEED`, the
# other curves often include a diverged run too, but their dotted lines keep the same shape.

# %%
FIRST_SEED = 420
NEXT_STATE = [(0, 1), (2, 0), (1, 3)]  # [state][action]: a transition table, faster than env.step


def train_agent(seed, alpha, alpha_w=0.0):
    """Return the total reward of each of 1,000 episodes."""
    sample_uniform, theta, w, total_rewards = (
        random.Random(seed).random,
        math.log(0.05 / 0.95),
        0.0,
        [],
    )
    for _ in range(1000):
        p_right, state, actions = compute_sigmoid(theta), 0, []
        while state != 3 and len(actions) < 1000:
            actions.append(1 if sample_uniform() < p_right else 0)
            state = NEXT_STATE[state][actions[-1]]
        total_rewards.append(-len(actions))
        theta, w = update_parameters(theta, w, actions, 2 * alpha, alpha_w)
    return total_rewards


seeds = range(FIRST_SEED, FIRST_SEED + RUN_COUNT)
vanilla_runs = {
    exponent: np.array([train_agent(seed, 2.0**exponent) for seed in seeds])
    for exponent in (-12, -13, -14)
}
baseline_runs = np.array([train_agent(seed, 2**-9, alpha_w=2**-6) for seed in seeds])


def plot_runs(title, curves):
    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    for label, total_rewards, color in curves:
        diverged_mask = total_rewards[:, -100:].mean(axis=1) < -500
        axes.plot(total_rewards.mean(axis=0), color=color, linewidth=0.8, label=label)
        if diverged_mask.any():
            label = f"the same, without {diverged_mask.sum()} diverged"
            axes.plot(
                total_rewards[~diverged_mask].mean(axis=0),
                ":",
                color=color,
                linewidth=0.8,
                label=label,
            )
    axes.axhline(best_value, color="black", linestyle="--", linewidth=1, label="the optimal policy")
    axes.set(title=title, xlabel="episode", ylabel=f"total reward, mean of {RUN_COUNT} runs")
    axes.set_ylim(-100, -5)
    figure.legend(loc="outside right center")
    plt.show()


curves = [
    (f"$α = 2^{{{exponent}}}$", vanilla_runs[exponent], f"C{i}")
    for i, exponent in enumerate(vanilla_runs)
]
plot_runs("After figure 13.1: vanilla REINFORCE", curves)
baseline_curve = "with a baseline,\n$α = 2^{-9}$, $α_w = 2^{-6}$", baseline_runs, "C4"
plot_runs("After figure 13.2: with and without a baseline", [baseline_curve, curves[1]])

# %% [markdown]
# **Question F.** See the first figure. How does a step size that is too small, or too large, affect
# convergence? In the second figure, REINFORCE with a baseline converges several times faster. A
# baseline does not change the expected gradient, so what causes the speedup?

# %% [markdown] tags=["answer"]
# *Answer.* $2^{-14}$ is stable but converges slowly. $2^{-12}$ converges fastest in a typical run,
# but a few runs diverge, which keeps the mean far below the optimal value. The speedup with a
# baseline comes from its step size, which is 16 times $2^{-13}$. The baseline centres the weights
# and reduces the variance, so training is stable at a step size at which vanilla REINFORCE
# diverges.

# %% [markdown]
# **Optional exercise:** test your answer by running vanilla REINFORCE with the baseline's step
# size: `[train_agent(seed, 2**-9)[-1] for seed in range(20)]`.
#
# Before submitting, restart the kernel and run all the cells.

# %%
marks.report()
