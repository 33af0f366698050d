# %% [markdown]
# # Lab 1: Write REINFORCE
#
# REINFORCE is a policy gradient method: it samples an episode, and increases the log-probability of
# each action in proportion to the return that followed it. In this lab you will
#
# 1. compute the update by hand, in a corridor with seven states;
# 2. write it in NumPy, and then in PyTorch with a neural network;
# 3. observe its convergence to a suboptimal policy on MineGrid, and identify the cause.
#
# The lab takes about an hour. It requires basic NumPy and PyTorch, and the definition of a
# gradient.
#
# Run the cells in order. Each **exercise** has a placeholder, either `...` or
# `raise NotImplementedError`, for you to replace. The cell then grades your solution and reports
# any error. Attempts are unlimited. Answer each **question** in two or three sentences, in the
# Markdown cell below it (double-click the cell to edit it).

# %%
import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch
from marking.lab1 import marks
from rollouts import show_episode
from torch import nn

from gym_minegrid import exact
from gym_minegrid.drawing import draw_policy

torch.set_num_threads(1)  # multithreading does not speed up a network this small

# %% tags=["parameters"]
# The number of independent runs of each experiment, each with a different random seed.
CORRIDOR_RUNS, GRID_RUNS, EXACT_RUNS = 200, 12, 4

# %% [markdown]
# ## 1. The corridor, by hand
#
# The states are s0 to s6, from left to right, and the initial state is s2. Action 0 is left and
# action 1 is right. The reward is 0.4 for entering s0, 1 for entering s6, and 0 otherwise. Both s0
# and s6 terminate the *episode*, which is otherwise truncated after 12 steps.
#
# A *policy* $\pi(a \mid s)$ is the probability of taking action $a$ in state $s$. In code it is an
# array with a row for each state and a column for each action. This episode is sampled from the
# uniform random policy:

# %%
corridor_env = gym.make("Corridor7-v0")
uniform_policy = np.full((7, 2), 0.5)
show_episode(corridor_env, uniform_policy, seed=1)

# %% [markdown]
# A reward received $k$ steps in the future is weighted by $\gamma^k$, where the *discount factor*
# $\gamma$ is 0.9 here. If step $t$ has reward $r_t$, the *return* from that step is
#
# $$G_t = r_t + \gamma r_{t+1} + \gamma^2 r_{t+2} + \dots = r_t + \gamma G_{t+1}.$$
#
# The *value* $J$ of a policy is the expected return $\mathbb{E}[G_0]$, and the objective is to
# maximise $J$. This environment is small enough for a solver to compute $J$ exactly. The solver is
# used only for evaluation; the agent has no access to it.

# %%
for name, action_probabilities in {
    "uniform": [0.5, 0.5],
    "always left": [1, 0],
    "always right": [0, 1],
}.items():
    print(f"{name:13} J = {exact.evaluate(corridor_env, [action_probabilities] * 7).value:.3f}")

# %% [markdown]
# The policy has one parameter $\theta(s)$ per state, and selects right with probability
#
# $$\pi(\text{right} \mid s) = \sigma(\theta(s)) = \frac{1}{1 + e^{-\theta(s)}}.$$
#
# Every $\theta$ is initialised to 0, which gives the uniform policy. After each episode, REINFORCE
# updates $\theta$ for each step $t$, along the gradient of the action's log-probability:
#
# $$\theta(s_t) \leftarrow \theta(s_t) + \alpha \, G_t \, \nabla \log \pi(a_t \mid s_t).$$
#
# $\alpha$ is the *learning rate*. Since $\sigma' = \sigma (1 - \sigma)$, the gradient is
#
# $$\nabla \log \pi(a \mid s) = \begin{cases}
# 1 - \pi(\text{right} \mid s) & \text{after a step to the right,} \\
# -\pi(\text{right} \mid s) & \text{after a step to the left.}
# \end{cases}$$
#
# All of an episode's updates are computed with the $\theta$ that generated it, and then summed.
#
# ### Exercise 1.1: one episode on paper
#
# With every $\theta = 0$ and $\alpha = 1$, the agent produces this episode:
#
# | $t$ | State $s_t$ | Action $a_t$ | Reward $r_t$ |
# |---|---|---|---|
# | 0 | s2 | right | 0 |
# | 1 | s3 | left | 0 |
# | 2 | s2 | left | 0 |
# | 3 | s1 | left | 0.4 |
#
# Find the four returns, and the total change of $\theta$ in s1, s2 and s3. Give each as a list of
# numbers, to three decimals or more.

# %%
# [G_0, G_1, G_2, G_3]
returns = [0.2916, 0.324, 0.36, 0.4]  # SOLUTION
# [change in s1, change in s2, change in s3]
theta_changes = [-0.5 * 0.4, 0.5 * 0.2916 - 0.5 * 0.36, -0.5 * 0.324]  # SOLUTION

marks.check("1.1", returns, theta_changes)

# %% [markdown]
# **Question A.** The optimal policy always selects right, yet this episode increased the
# probability of *left* in all three states. How can REINFORCE converge to the optimal policy?

# %% [markdown] tags=["answer"]
# *Answer.* All returns are non-negative here, so every sampled action is reinforced, and a single
# episode does not compare actions. Episodes that reach s6 update $\theta$ in the opposite
# direction, and the short ones have larger returns. The update is correct only in expectation: over
# many episodes, the action with the higher expected return gains probability.

# %% [markdown]
# ## 2. The corridor, in NumPy
#
# Each iteration has three phases: **collect** an episode, **compute** each step's return, and
# **update** $\theta$. The function below implements the first. `env.reset` starts an episode, and
# `env.step` executes one action. An episode is `terminated` when it reaches a terminal state, and
# `truncated` when it reaches `max_episode_steps`.


# %%
def collect_episode(env, policy, rng):
    """Sample one episode, and return three per-step arrays: states, actions and rewards."""
    cumulative_probabilities = np.cumsum(policy, axis=1)[:, :-1]
    state, _ = env.reset()
    transitions = []
    while True:
        action = cumulative_probabilities[state].searchsorted(rng.random())
        next_state, reward, terminated, truncated, _ = env.step(action)
        transitions.append((state, action, reward))
        if terminated or truncated:
            return tuple(np.array(column) for column in zip(*transitions, strict=True))
        state = next_state


print(*collect_episode(corridor_env, uniform_policy, np.random.default_rng(0)), sep="\n")

# %% [markdown]
# ### Exercise 1.2: the returns
#
# Return a NumPy array of floats with $G_t$ for each step. Iterate backward from the last step,
# where the return equals the reward.


# %%
def compute_returns_to_go(rewards, gamma):
    """Return [G_0, G_1, ...] for the rewards [r_0, r_1, ...]."""
    # BEGIN SOLUTION
    returns, next_return = np.zeros(len(rewards)), 0.0
    for t in reversed(range(len(rewards))):
        returns[t] = next_return = rewards[t] + gamma * next_return
    return returns
    # END SOLUTION


marks.check("1.2", compute_returns_to_go)

# %% [markdown]
# ### Exercise 1.3: the update
#
# Implement the update of exercise 1.1. Return an array of length 7 that contains, for each state,
# the sum of $G_t \nabla \log \pi(a_t \mid s_t)$ over the steps taken from that state. Do not modify
# `theta` in place.


# %%
def compute_sigmoid(theta):
    return 1 / (1 + np.exp(-theta))


def compute_theta_update(theta, states, actions, returns):
    """Return the change of θ for one episode, with α = 1. Actions are 0 (left) or 1 (right)."""
    # BEGIN SOLUTION
    p_right, theta_update = compute_sigmoid(theta), np.zeros(len(theta))
    for state, action, return_ in zip(states, actions, returns, strict=True):
        theta_update[state] += return_ * (action - p_right[state])
    return theta_update
    # END SOLUTION


marks.check("1.3", compute_theta_update)

# %% [markdown]
# To derive this update, let $p(\tau)$ be the probability of an episode $\tau$, so that
# $J = \sum_\tau p(\tau) \, G_0(\tau)$. The chain rule gives $\nabla p = p \, \nabla \log p$. Since
# $p(\tau)$ is a product with a factor $\pi(a_t \mid s_t)$ for each step, its logarithm is a sum:
#
# $$\nabla J = \sum_\tau p(\tau) \, G_0 \, \nabla \log p(\tau)
# = \mathbb{E} \Big[ G_0 \sum_t \nabla \log \pi(a_t \mid s_t) \Big].$$
#
# This is an expectation over episodes, so it can be estimated by sampling, without a model of the
# dynamics. An action does not affect earlier rewards, so they can be removed from its weight, which
# leaves $\gamma^t G_t$. Like most implementations, we also omit the factor $\gamma^t$. Lab 2
# measures the resulting bias.
#
# The training loop combines the three phases. Results vary with the random seed, so we plot many
# independent runs.


# %%
def train_corridor(seed, alpha, episode_count=50):
    """Return the exact value J of the policy before each episode, and after the last."""
    rng, theta, values = np.random.default_rng(seed), np.zeros(7), []
    for _ in range(episode_count + 1):
        policy = np.column_stack([1 - compute_sigmoid(theta), compute_sigmoid(theta)])
        values.append(exact.evaluate(corridor_env, policy).value)
        states, actions, rewards = collect_episode(corridor_env, policy, rng)
        returns = compute_returns_to_go(rewards, 0.9)
        theta = theta + alpha * compute_theta_update(theta, states, actions, returns)
    return values


figure, panels = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
suboptimal_fractions = {}
for alpha, panel in zip([1, 4], panels, strict=True):
    curves = np.array([train_corridor(seed, alpha) for seed in range(CORRIDOR_RUNS)])
    suboptimal_fractions[alpha] = np.mean(curves[:, -1] < 0.4)
    panel.plot(curves.T, color="C0", alpha=0.12, linewidth=1)
    panel.axhline(0.729, color="C2", linestyle="--", label="always right")
    panel.axhline(0.36, color="C3", linestyle=":", label="always left")
    panel.set(
        title=f"α = {alpha}: {suboptimal_fractions[alpha]:.0%} of runs end below 0.4",
        xlabel="episode",
    )
panels[0].set_ylabel("exact value J of each run")
figure.legend(*panel.get_legend_handles_labels(), loc="outside right center")
plt.show()

# %% [markdown]
# **Question B.** Some runs converge to the suboptimal terminal state s0. Why do they not recover,
# and why does a larger $\alpha$ make this more frequent?

# %% [markdown] tags=["answer"]
# *Answer.* The data are sampled on-policy. A few early episodes that terminate in s0 increase the
# probability of left, so it is sampled and reinforced more often, until s6 is almost never reached.
# With a larger $\alpha$, the sampling noise of the first few updates can saturate $\sigma(\theta)$
# near 0 before it averages out.

# %% [markdown]
# ## 3. A policy network on MineGrid
#
# MineGrid has 36 states, numbered in row-major order, and four actions: up, down, left and right. A
# step has reward −1, even if the grid boundary blocks it. Each lightning cell gives +5 instead,
# once. A mine gives −100 and the goal +100, and both terminate the episode. The horizon is 100
# steps, and $\gamma = 0.99$. This is the optimal policy:

# %%
grid_env = gym.make("MineGrid6x6-v0")
solution = exact.solve(grid_env)
print(f"The optimal policy has J = {solution.value:.2f}")
show_episode(grid_env, solution.policy)

# %% [markdown]
# A tabular policy would suffice here, but does not scale to observations such as images, so we use
# a neural network. Its input is the *one-hot* encoding of the state: a vector of length 36 with a 1
# at the state's index and 0 elsewhere. Its outputs are four *logits* $z_a$, which the *softmax*
# converts to probabilities:
#
# $$\pi(a \mid s) = \frac{e^{z_a}}{\sum_b e^{z_b}}.$$
#
# ### Exercise 1.4: the network
#
# Build 36 → 128 → 128 → 4 as an `nn.Sequential` of `nn.Linear(in_features, out_features)` layers,
# with an `nn.ReLU()` after each of the two hidden layers. The network outputs logits, so omit the
# softmax.


# %%
def make_network():
    # BEGIN SOLUTION
    return nn.Sequential(
        nn.Linear(36, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 4)
    )
    # END SOLUTION


marks.check("1.4", make_network)

# %% [markdown]
# ### Exercise 1.5: the loss
#
# PyTorch computes $\nabla \log \pi$ for every parameter by automatic differentiation. It requires a
# *loss* for which gradient descent equals the REINFORCE update:
#
# $$L = -\sum_t w_t \log \pi(a_t \mid s_t).$$
#
# In this part, the weight $w_t$ is the return $G_t$. `x.log_softmax(-1)` converts each row of
# logits to log-probabilities, and `x[torch.arange(n), columns]` selects one entry from each of `n`
# rows.


# %%
def compute_episode_loss(logits, actions, weights):
    """Return L as a scalar tensor. `logits` is [step, action], and the others are [step]."""
    # BEGIN SOLUTION
    log_probs = logits.log_softmax(-1)[torch.arange(len(actions)), actions]
    return -(weights * log_probs).sum()
    # END SOLUTION


marks.check("1.5", compute_episode_loss)

# %% [markdown]
# ### Exercise 1.6: the update
#
# Run a forward pass, and take one gradient descent step on your loss. `loss.backward()`
# *accumulates* the gradient in each parameter's `.grad`, `optimizer.step()` updates the parameters,
# and `optimizer.zero_grad()` resets the gradients. Call the three in a valid order.


# %%
def update_policy(network, optimizer, inputs, actions, weights):
    """Take one gradient step on an episode. `inputs` has a one-hot row for each step."""
    # BEGIN SOLUTION
    loss = compute_episode_loss(network(inputs), actions, weights)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    # END SOLUTION


marks.check("1.6", update_policy)

# %% [markdown]
# The training loop below has the same three phases: collect, compute returns and update. The
# optimizer is Adam, which adapts the step size of each parameter. `baseline_rate` is used in part
# 5; its default of 0 disables the baseline.

# %%
ONE_HOT = torch.eye(36)  # row s is the input for state s


def create_agent(seed):
    torch.manual_seed(seed)
    network = make_network()
    return network, torch.optim.Adam(network.parameters(), lr=0.004)


def get_policy(network):
    return network(ONE_HOT).detach().double().softmax(-1).numpy()


def train_grid(env, seed, baseline_rate=0.0, episode_count=500):
    """Return the policy before each episode."""
    network, optimizer = create_agent(seed)
    rng, baseline, policies = np.random.default_rng(seed), np.zeros(36), []
    for _ in range(episode_count):
        policies.append(get_policy(network))
        states, actions, rewards = collect_episode(env, policies[-1], rng)
        returns = compute_returns_to_go(rewards, 0.99)
        weights = torch.tensor(returns - baseline[states], dtype=torch.float32)
        update_policy(network, optimizer, ONE_HOT[states], torch.tensor(actions), weights)
        for state, return_ in zip(states, returns, strict=True):
            baseline[state] += baseline_rate * (return_ - baseline[state])
    return policies


# %% [markdown]
# The next cell plots the learning curves; reading its code is optional. In the policy diagram, a
# longer and darker arrow indicates a higher action probability.
#
# Before you run the cell, predict the policy after 500 episodes. Training takes up to a minute.


# %%
def show_runs(env, runs, title):
    """Plot each run's exact value, and draw the last policy of the median run, which it returns."""
    _, (curve_axes, policy_axes) = plt.subplots(
        1, 2, figsize=(9, 3.8), width_ratios=[3, 2], layout="constrained"
    )
    for policies in runs:
        update_indices = np.linspace(0, len(policies) - 1, 50).astype(int)
        values = [exact.evaluate(env, policies[i]).value for i in update_indices]
        curve_axes.plot(update_indices, values, color="C0", alpha=0.5)
    curve_axes.axhline(optimal_value := exact.solve(env).value, color="C2", linestyle="--")
    curve_axes.text(0, optimal_value + 4, "the optimal policy", color="C2")
    curve_axes.set(
        title=title, xlabel="update", ylabel="exact value J of each run", ylim=(-110, 115)
    )
    final_policies = sorted((run[-1] for run in runs), key=lambda p: exact.evaluate(env, p).value)
    median_policy = final_policies[len(final_policies) // 2]
    policy_axes.imshow(draw_policy(env.unwrapped.world, median_policy))
    policy_axes.set_title("The median run's last policy")
    policy_axes.axis("off")
    plt.show()
    evaluations = [exact.evaluate(env, policy) for policy in final_policies]
    success_count, stall_count = (
        sum(evaluation.success_rate > 0.5 for evaluation in evaluations),
        sum(evaluation.length > 50 for evaluation in evaluations),
    )
    print(f"Of {len(runs)} runs, {success_count} usually reach the goal and {stall_count} stall.")
    return median_policy


vanilla_runs = [train_grid(grid_env, seed) for seed in range(GRID_RUNS)]
learned_policy = show_runs(grid_env, vanilla_runs, "REINFORCE")
show_episode(grid_env, learned_policy)

# %% [markdown]
# ## 4. Why it stalls
#
# Every function passed its check, yet most runs converge to a policy that *stalls*: the agent steps
# into the boundary, or cycles between states, until truncation. To find the cause, evaluate the
# uniform policy, which approximates the policy of a newly initialised network:

# %%
uniform_result = exact.evaluate(grid_env, np.full((36, 4), 0.25))
print(f"J = {uniform_result.value:.1f}. The mean episode length is {uniform_result.length:.1f}.")
print(f"The probability that an episode reaches the goal is {uniform_result.success_rate:.5f}.")

# %% [markdown]
# ### Exercise 1.7: the value of stalling, and the probability of no success
#
# Without the solver, compute
#
# - the value $J$ of stalling, with reward −1 on each of 100 steps and $\gamma = 0.99$;
# - the probability, from 0 to 1, that 100 episodes of the uniform policy never reach the goal.
#
# Write each as a Python expression, or as a number with at least three significant digits.

# %%
stalling_value = -(1 - 0.99**100) / (1 - 0.99)  # SOLUTION
no_goal_probability = (1 - uniform_result.success_rate) ** 100  # SOLUTION

marks.check("1.7", stalling_value, no_goal_probability)

# %% [markdown]
# Stalling therefore has a higher value than the uniform policy, and the goal is rarely sampled.
# There are two hypotheses:
#
# 1. **Local optimum**: the expected gradient leads to stalling, so a larger batch would not help.
# 2. **Sampling error**: the expected gradient leads to the goal, but its sample estimate does not.
#
# The two are usually hard to distinguish. Here the solver computes the *expected* REINFORCE update,
# which corresponds to an infinite batch size. We train the same network with it on MineGrid, and on
# a variant whose goal reward is −100, equal to that of a mine.


# %%
def train_with_expected_gradient(env, seed, update_count=100):
    network, optimizer = create_agent(seed)
    policies = []
    for _ in range(update_count):
        policies.append(get_policy(network))
        mean_gradient = exact.evaluate(env, policies[-1]).gradient_without_gamma_t  # for each logit
        optimizer.zero_grad()
        network(ONE_HOT).backward(-torch.tensor(mean_gradient, dtype=torch.float32))
        optimizer.step()
    return policies


no_goal_env = gym.make("MineGrid6x6-v0", goal_reward=-100)
exact_runs = [train_with_expected_gradient(grid_env, seed) for seed in range(EXACT_RUNS)]
no_goal_runs = [train_with_expected_gradient(no_goal_env, seed) for seed in range(EXACT_RUNS)]
_ = show_runs(grid_env, exact_runs, "Expected gradient")
_ = show_runs(no_goal_env, no_goal_runs, "Expected gradient, with goal reward −100")

# %% [markdown]
# **Question C.** Which hypothesis is correct? Use both experiments, and your results from exercise
# 1.7, to explain why REINFORCE stalls.

# %% [markdown] tags=["answer"]
# *Answer.* Sampling error. With the expected gradient, the same network reaches the goal. However,
# the gradient's component toward the goal comes from about 1 episode in 620, and 100 episodes
# contain no such episode with probability 0.85. The samples then resemble those of the variant with
# no goal reward, where even the exact gradient leads to stalling, since −63.4 exceeds −99.4.
# High-variance updates soon make the policy nearly deterministic, which ends exploration.

# %% [markdown]
# ## 5. A baseline
#
# Initially, almost every return is close to −100. Every sampled action therefore receives a large
# negative weight, and the resulting variance dominates the differences between actions. A
# *baseline* $b(s)$ estimates the expected return from state $s$. With the weight
#
# $$w_t = G_t - b(s_t),$$
#
# an action's probability increases only if its return *exceeds the baseline*. `train_grid`
# estimates $b$ with an exponential moving average. `update_policy` needs no change.

# %%
baseline_runs = [train_grid(grid_env, seed, baseline_rate=0.1) for seed in range(GRID_RUNS)]
learned_policy = show_runs(grid_env, baseline_runs, "REINFORCE with a baseline")
show_episode(grid_env, learned_policy)

# %% [markdown]
# More runs now reach the goal, though rarely all, and often by a trajectory that omits some
# lightning rewards. Lab 2 shows why a baseline reduces variance without changing the expected
# update, and lab 3 adds further techniques that stabilise training.
#
# **Optional exercise:** make the return of stalling lower than that of a mine, with
# `gym.make("MineGrid6x6-v0", step_reward=-2)`. Predict the policy that REINFORCE learns without a
# baseline, and test the prediction with `train_grid` and `show_runs`.
#
# Before submitting, restart the kernel and run all the cells.

# %%
marks.report()
