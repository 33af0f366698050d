# %% [markdown]
# # Lab 3: From REINFORCE to PPO
#
# PPO, *proximal policy optimisation*, is one of the most widely used reinforcement learning
# algorithms. It extends the policy gradient update of lab 1,
#
# $$\theta \leftarrow \theta + \alpha \sum_t w_t \, \nabla \log \pi(a_t \mid s_t),$$
#
# with a few modifications, most of which affect only the weights $w_t$. In this lab you will
#
# 1. enable the modifications one at a time, and measure the effect of each;
# 2. implement GAE and the clipped loss, the two most error-prone formulas;
# 3. debug a PPO implementation whose learning curve appears normal.
#
# The lab takes about an hour, and requires labs 1 and 2, and the `train` extra of gym-minegrid.
# Replace each placeholder and run its cell to grade it, and answer each question in two or three
# sentences.

# %%
import inspect
import runpy
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch
from marking.lab3 import marks
from rollouts import show_episode

from gym_minegrid import exact
from minegrid_agents import PRESETS, train_population

torch.set_num_threads(1)  # multithreading does not speed up networks this small

# %% tags=["parameters"]
SEED_COUNT = 40  # agents trained per configuration
CARTPOLE_STEPS = 15_000

# %% [markdown]
# ## 1. Variance reduction and exploration
#
# We use the library's REINFORCE, with the 36 → 128 → 128 → 4 network of lab 1, because it is fast
# enough to train many seeds per configuration. Each variant adds one technique to the previous
# variant. Every agent is evaluated by the exact value $J$ of its policy on MineGrid, at two
# timestep budgets.
#
# | Variant | Modification | Purpose |
# |---|---|---|
# | textbook | none: $w_t = G_t$, with one episode for each update | |
# | baseline | $w_t = G_t - V(s_t)$, where the critic $V$ is a running mean | less variance |
# | batches | 4 episodes for each update, with weights scaled to about 1 | less variance |
# | exploration | a decaying regulariser against near-zero probabilities | more exploration |
#
# The first call compiles the library's code, which can take half a minute.

# %%
grid_env = gym.make("MineGrid6x6-v0")
OPTIMAL_VALUE = exact.solve(grid_env).value
TIMESTEP_BUDGETS = 4_000, 15_000
variants, policies, values = {}, {}, {}


def add_variant(name, base_variant=None, **option_overrides):
    """Train SEED_COUNT agents for each budget, applying `option_overrides` to `base_variant`."""
    variants[name] = variants.get(base_variant, {}) | option_overrides
    for total_timesteps in TIMESTEP_BUDGETS:
        agents = train_population(
            "MlpPolicy", grid_env, total_timesteps, seeds=range(SEED_COUNT), **variants[name]
        )
        policies[name, total_timesteps] = agents.policies
        values[name, total_timesteps] = np.array(
            [exact.evaluate(grid_env, p).value for p in agents.policies]
        )


def show_variants(*names):
    """Plot each agent's exact value, and the mean value of each variant."""
    figure_size = 9, 1.2 + 0.5 * len(names)
    figure, panels = plt.subplots(1, 2, figsize=figure_size, sharey=True, layout="constrained")
    for total_timesteps, panel in zip(TIMESTEP_BUDGETS, panels, strict=True):
        for row_index, name in enumerate(names):
            positions = row_index + np.linspace(-0.25, 0.25, SEED_COUNT)
            panel.scatter(values[name, total_timesteps], positions, s=12, color="C0", alpha=0.6)
            panel.vlines(
                values[name, total_timesteps].mean(), row_index - 0.4, row_index + 0.4, "black"
            )
        panel.axvline(OPTIMAL_VALUE, color="C2", linestyle="--", linewidth=1)
        panel.set(title=f"After {total_timesteps:,} steps", xlim=(-110, 110))
    figure.supxlabel(
        "exact value J (dot: one agent; bar: the mean; dashes: the optimal policy)", size=10
    )
    panels[0].set_yticks(range(len(names)), names)
    panels[0].invert_yaxis()
    plt.show()


add_variant("textbook", **PRESETS["textbook"], learning_rate=0.002)
add_variant("baseline", base_variant="textbook", baseline="critic")
add_variant("batches", base_variant="baseline", episodes_per_update=4, scale_advantages=True)
add_variant("exploration", base_variant="batches", ent_coef=0.2)
show_variants("textbook", "baseline", "batches", "exploration")

# %% [markdown]
# **Question A.** The values cluster near −63, 83 and 94. Which policy corresponds to each cluster?
# Which variants *reduce* the value at 4,000 steps, and what is their benefit at 15,000?

# %% [markdown] tags=["answer"]
# *Answer.* Near −63 the policy stalls, near 83 it follows a short trajectory to the goal without
# lightning rewards, and near 94 it is optimal. Batching and exploration slow early learning, since
# there are a quarter as many updates and the policy's entropy remains high. At 15,000 steps they
# improve the value, because almost no agent stalls.

# %% [markdown]
# ## 2. Bootstrapping from the critic
#
# The next variant is GAE, from lab 2, which reduces variance at the cost of bias from the critic.
# Bootstrapping also permits an update before an episode ends. PPO therefore collects a fixed number
# of steps, a *rollout*, which can span several episodes. The formula must handle two types of
# episode boundary:
#
# | Flag | Meaning | Value after the step | Does the sum continue to the next step? |
# |---|---|---|---|
# | neither | the episode continues | $V(s')$ | yes |
# | `terminated` | a terminal state was reached | 0 | no |
# | `truncated` | the horizon was reached in a non-terminal state | $V(s')$ | no |
#
# Here $s'$ is the next observation. As in lab 2,
#
# $$\delta_t = r_t + \gamma \, (\text{value after the step}) - V(s_t), \qquad
# A_t = \delta_t + \gamma \lambda \, A_{t+1},$$
#
# where $A_{t+1}$ is 0 at an episode boundary, and after the rollout's last step.
#
# ### Exercise 3.1: GAE for a rollout
#
# The first five arguments are NumPy arrays with an entry for each step. `values` contains $V(s_t)$
# and `next_values` contains $V(s')$. The flags are 0.0 or 1.0. Part 5 copies this function and your
# loss into a module, so they must reference no global names except `np` and `torch`.


# %%
def gae(rewards, values, next_values, terminated, truncated, gamma, lam):
    """Return the advantages [A_0, A_1, ...]."""
    # BEGIN SOLUTION
    td_errors = rewards + gamma * next_values * (1 - terminated) - values
    continuation_mask = (1 - terminated) * (1 - truncated)
    advantages, next_advantage = np.zeros_like(td_errors), 0.0
    for t in reversed(range(len(td_errors))):
        advantages[t] = next_advantage = (
            td_errors[t] + gamma * lam * continuation_mask[t] * next_advantage
        )
    return advantages
    # END SOLUTION


marks.check("3.1", gae)

# %% [markdown]
# The library enables GAE with the option `gae_lambda`, but still collects complete episodes.

# %%
add_variant("λ = 0.8", base_variant="exploration", gae_lambda=0.8)
show_variants("exploration", "λ = 0.8")

# %% [markdown]
# GAE has little effect on the value at 15,000 steps, but convergence is much faster.
#
# ## 3. Sample reuse
#
# Sampling usually dominates the cost of training, so PPO takes several gradient steps per batch.
# After the first step, the policy $\pi$ differs from the behaviour policy $\mu$ that collected the
# batch. As in lab 2, we correct for this with a per-step importance ratio:
#
# $$w_t = \rho_t A_t, \qquad \rho_t = \frac{\pi(a_t \mid s_t)}{\mu(a_t \mid s_t)}.$$
#
# Each pass over the batch is an *epoch*. The next variant uses 8 epochs.

# %%
add_variant("8 epochs", base_variant="λ = 0.8", epochs=8, clip_range=None)
show_variants("λ = 0.8", "8 epochs")

# %% [markdown]
# After only 4,000 steps most agents now reach the goal, but some have converged to stalling. Lab 2
# showed that the per-step approximation is accurate only while $\pi$ is close to $\mu$, and this
# update does not constrain their divergence. PPO therefore maximises the *clipped objective*:
#
# $$\min \big( \rho_t A_t, \;
# \operatorname{clip}(\rho_t, 1 - \varepsilon, 1 + \varepsilon) \, A_t \big).$$
#
# For a positive $A_t$, the objective is constant once $\rho_t$ exceeds $1 + \varepsilon$. For a
# negative $A_t$, it is constant once $\rho_t$ is below $1 - \varepsilon$. In both regions the
# gradient, and hence the weight $w_t$, is 0. Elsewhere both the objective and the weight are
# $\rho_t A_t$, because $\nabla \rho_t = \rho_t \nabla \log \pi$.
#
# ### Exercise 3.2: which steps still have a gradient?
#
# With $\varepsilon = 0.2$, give $w_t$ for these five steps, as a list. It helps to sketch the
# objective against $\rho$, once for each sign of $A$.
#
# | Index | 0 | 1 | 2 | 3 | 4 |
# |---|---|---|---|---|---|
# | $\rho$ | 1.1 | 1.5 | 0.5 | 1.5 | 0.5 |
# | $A$ | +2 | +2 | +2 | −2 | −2 |

# %%
weights = [2.2, 0, 1, -3, 0]  # SOLUTION

marks.check("3.2", weights)

# %% [markdown]
# ### Exercise 3.3: the clipped loss
#
# The loss is the negative mean of the objective. The first three arguments are tensors with an
# entry for each step: $\log \pi$, $\log \mu$ and $A$. Use `.exp()`, `.clamp(low, high)` and
# `torch.minimum`.


# %%
def compute_clipped_loss(log_probs, old_log_probs, advantages, clip_range):
    # BEGIN SOLUTION
    ratios = (log_probs - old_log_probs).exp()
    clipped_ratios = ratios.clamp(1 - clip_range, 1 + clip_range)
    return -torch.minimum(ratios * advantages, clipped_ratios * advantages).mean()
    # END SOLUTION


marks.check("3.3", compute_clipped_loss)

# %% [markdown]
# The next cell plots your objective against $\rho$, and then trains the last variant.

# %%
ratios = torch.linspace(0.4, 1.6, 61)
figure, panels = plt.subplots(1, 2, figsize=(7, 2.6), layout="constrained")
for advantage, panel in zip([2.0, -2.0], panels, strict=True):
    samples = [
        (ratio.log(), torch.zeros(1), torch.tensor([advantage])) for ratio in ratios[:, None]
    ]
    panel.plot(ratios, [-compute_clipped_loss(*sample, 0.2).item() for sample in samples])
    panel.axvspan(0.8, 1.2, color="grey", alpha=0.15)
    panel.set(title=f"A = {advantage:+.0f}", xlabel="ratio ρ", ylabel="objective")
plt.show()

add_variant("clipping", base_variant="8 epochs", clip_range=0.2)
show_variants(*variants)

median_index = np.argsort(values["clipping", TIMESTEP_BUDGETS[-1]])[SEED_COUNT // 2]
show_episode(
    grid_env, policies["clipping", TIMESTEP_BUDGETS[-1]][median_index]
)  # the median agent of the last variant

# %% [markdown]
# The last variant has PPO's objective. Most PPO implementations differ in three further details:
# they collect fixed-length rollouts, split each epoch into minibatches, and use an entropy bonus
# for exploration.
#
# **Question B.** Compare the last two variants. Does clipping improve the highest or the lowest
# values more? What effect would clipping have with `epochs=1`?

# %% [markdown] tags=["answer"]
# *Answer.* The lowest. The best agents reach the same value without clipping, but it bounds the
# policy change, so one noisy batch cannot collapse the policy to stalling. With one epoch it has no
# effect: the only gradient step is taken at $\pi = \mu$, where every ratio is 1.

# %% [markdown]
# ## 4. A new task
#
# Hyperparameters tuned for one task may not transfer to another. In Gymnasium's `CliffWalking`, the
# shortest path to the goal has 13 steps, along the edge of a cliff. Each step has reward −1.
# Entering the cliff has reward −100 and returns the agent to the initial state. We truncate
# episodes at 200 steps. The goal has no positive reward; it only terminates the episode.
#
# ### Exercise 3.4: hyperparameter tuning
#
# Find options with which the greedy policies of at least 16 of 20 agents reach the goal after
# 10,000 training steps. Use `evaluate_options` to experiment. The grader uses held-out seeds, so
# overfitting to these seeds does not help. Vary one hyperparameter at a time. The most relevant
# are:
#
# - `episodes_per_update`, `epochs`, `gae_lambda` and `learning_rate`, introduced above;
# - `equal_states=True`, which divides $w_t$ by the visit count of $s_t$ in the batch, so that
#   frequently visited states do not dominate the gradient.

# %%
cliff_env = gym.make("CliffWalking-v1", max_episode_steps=200)


def evaluate_options(options):
    agents = train_population("MlpPolicy", cliff_env, 10_000, seeds=range(20), **options)
    lengths = [round(exact.evaluate(cliff_env, exact.greedy(p)).length) for p in agents.policies]
    print(f"{sum(n < 200 for n in lengths)} of 20 reach the goal. Lengths: {sorted(lengths)}")


print(variants["clipping"])
evaluate_options(variants["clipping"])

# %%
# A dict of the options to change, such as {"epochs": 2}.
option_overrides = {"episodes_per_update": 1, "gae_lambda": 0.6, "equal_states": True}  # SOLUTION

marks.check("3.4", variants["clipping"], option_overrides)

# %% [markdown]
# ## 5. Debugging a trainer
#
# `ppo.py` is a complete PPO implementation in under 100 lines, with rollouts and a critic network.
# It imports your two functions from a module that the next cell writes. The student version
# contains one bug.
#
# A common smoke test for a trainer is CartPole, where the return is the number of steps for which a
# pole remains upright, up to a horizon of 500.

# %%
sources = [
    "import numpy as np\nimport torch\n",
    *map(inspect.getsource, [gae, compute_clipped_loss]),
]
Path("my_parts.py").write_text("\n\n".join(sources), "utf-8")

episode_rewards = runpy.run_path("ppo.py")["train"]("CartPole-v1", 0.99, CARTPOLE_STEPS, seed=0)
figure, axes = plt.subplots(figsize=(7, 2.8), layout="constrained")
axes.plot(np.cumsum(episode_rewards), episode_rewards, ".")
axes.set(title="ppo.py on CartPole", xlabel="steps of training", ylabel="reward of each episode")
plt.show()

# %% [markdown]
# The return increases, and both of your functions passed their checks. This is typical of
# reinforcement learning bugs: no exception is raised and the learning curve improves, but the agent
# optimises a slightly different objective.
#
# `minegrid check` runs a trainer on a test environment with random rewards, and records the
# gradients of its first updates. From these it recovers each step's weight $w_t$, and infers the
# advantage formula that the code implements. To run it from a terminal in this directory:
#
# ```sh
# minegrid check --gamma 0.9 -- python ppo.py "{env}" --gamma 0.9
# ```
#
# ### Exercise 3.5: locate and fix the bug
#
# The cell below runs that same check, which takes a few seconds. Read its report: which term of the
# advantage is wrong, and at which steps? Then open `ppo.py`, fix the bug, save the file, and run
# the cell again. The fix is a small code change, not a hyperparameter change.

# %%
marks.check("3.5", "ppo.py")

# %% [markdown]
# **Question C.** What was the bug? Why did it have no effect after a *termination*, and why did
# neither the check of your `gae` nor the CartPole learning curve detect it?

# %% [markdown] tags=["answer"]
# *Answer.* The student's `ppo.py` resets the env *before* it stores the step, so at the end of an
# episode `next_observation` is the first observation of the next one. The check reports
# `reset observation`. The fix is to store the step first. After a termination that value is
# multiplied by 0, so only truncations are affected. `gae` is correct, but its input was not.
# On CartPole an episode is truncated only at 500 steps, when the task is already learned.

# %% [markdown]
# **Optional exercise:** inject another bug into a copy of `ppo.py`, and test whether the check
# identifies it. Can you find a false negative? Why does the check not detect it?
#
# Before submitting, restart the kernel and run all the cells. Also submit `ppo.py`.

# %%
marks.report()
