# %% [markdown]
# # Lab 4: RLOO and GRPO
#
# A language model is a policy whose actions are tokens. RLOO and GRPO train it with the policy
# gradient of lab 1: they sample a *group* of responses to one prompt, and increase the probability
# of those with higher rewards. In this lab you will
#
# 1. write the advantages of both methods, and two losses over tokens;
# 2. compute the exact mean of each estimator, and see which are biased.
#
# The lab takes about half an hour, and requires lab 1. Replace each placeholder and run its cell to
# grade it, and answer each question in two or three sentences.

# %%
import matplotlib.pyplot as plt
import torch
from marking.lab4 import marks

torch.set_num_threads(1)  # multithreading does not speed up a model this small

# %% [markdown]
# ## 1. A model with two tokens
#
# At each position $t$ the model emits `think`, with probability $\sigma(\theta_t)$, or otherwise
# `answer`, which terminates the response. Each `think` token increases the probability of a correct
# answer, but a response is truncated after four tokens. The reward is 1 for a correct answer, minus
# 0.01 for each token.
#
# | Response | Probability that it is correct |
# |---|---|
# | `answer` | 0.6 |
# | `think answer` | 0.8 |
# | `think think answer` | 0.9 |
# | `think think think answer` | 0.95 |
# | `think think think think` | 0 |
#
# There are nine *outcomes*: four responses that are each correct or incorrect, and the truncated
# response. The sequences are padded to equal length, and a *mask* is 1 for a generated token and 0
# for padding.

# %%
THINK_COUNTS = torch.tensor([0, 0, 1, 1, 2, 2, 3, 3, 4])  # [outcome]
IS_CORRECT = torch.tensor([1, 0, 1, 0, 1, 0, 1, 0, 0])
ACCURACY = torch.tensor([0.6, 0.8, 0.9, 0.95, 0])[THINK_COUNTS]
IS_THINK = torch.arange(4) < THINK_COUNTS[:, None]  # [outcome, token]
MASK = (torch.arange(4) <= THINK_COUNTS[:, None]).float()
LENGTHS = MASK.sum(1)
REWARDS = IS_CORRECT - 0.01 * LENGTHS


def compute_log_probs(theta):
    """log π of each token, as [outcome, token]. The entries at padding are meaningless."""
    return torch.nn.functional.logsigmoid(torch.where(IS_THINK, theta, -theta))


def compute_probabilities(theta):
    """The probability of each outcome."""
    response_probabilities = (compute_log_probs(theta) * MASK).sum(1).exp()
    return response_probabilities * torch.where(IS_CORRECT == 1, ACCURACY, 1 - ACCURACY)


def compute_value(theta):
    """J, the exact mean reward. Autograd gives its exact gradient."""
    return compute_probabilities(theta) @ REWARDS


print(f"At θ = 0, J = {compute_value(torch.zeros(4)):.3f}. The optimum is 0.95 - 0.04 = 0.91.")

# %% [markdown]
# ## 2. Advantages from a group
#
# Neither method has a critic. Each compares a response's reward $r_i$ with the rest of its group of
# $n$, and gives all of the response's tokens one advantage $A_i$:
#
# $$\text{RLOO:} \quad A_i = r_i - \frac{1}{n - 1} \sum_{j \ne i} r_j, \qquad
# \text{GRPO:} \quad A_i = \frac{r_i - \operatorname{mean}(r)}{\operatorname{std}(r) + 10^{-6}}.$$
#
# RLOO stands for *REINFORCE leave-one-out*, and GRPO for *group relative policy optimisation*. As
# in `torch.std`, the variance is the sum of squared deviations divided by $n - 1$.
#
# ### Exercise 4.1: one group on paper
#
# Four responses are all correct, and the first is one token shorter. Their rewards are 0.97, 0.96,
# 0.96 and 0.96. Give each method's advantage for the *first* response, to three decimals or more.

# %%
rloo_advantage = 0.97 - 0.96  # SOLUTION
grpo_advantage = 0.0075 / 0.005  # SOLUTION

marks.check("4.1", rloo_advantage, grpo_advantage)

# %% [markdown]
# **Question A.** What would each advantage be if the rewards were 1, 0, 0 and 0? What information
# does RLOO preserve that GRPO discards?

# %% [markdown] tags=["answer"]
# *Answer.* The RLOO advantage would be 1, which is 100 times larger, and the GRPO advantage would
# remain 1.5. Dividing by the standard deviation discards the scale of the reward differences in a
# group, so a response that is one token shorter has the same advantage as the only correct
# response.

# %% [markdown]
# ### Exercise 4.2: both advantages
#
# `rewards` is a tensor [group, response]. Return a tensor of the same shape. You will need
# `keepdim=True`, as in `rewards.sum(1, keepdim=True)`.


# %%
def compute_rloo_advantages(rewards):
    # BEGIN SOLUTION
    baselines = (rewards.sum(1, keepdim=True) - rewards) / (rewards.shape[1] - 1)
    return rewards - baselines
    # END SOLUTION


def compute_grpo_advantages(rewards):
    # BEGIN SOLUTION
    return (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    # END SOLUTION


marks.check("4.2", compute_rloo_advantages, compute_grpo_advantages)

# %% [markdown]
# ## 3. A loss over tokens
#
# For a batch of $N$ responses, of which response $i$ has $T_i$ tokens, lab 1's loss sums over the
# tokens. GRPO's takes each response's mean instead:
#
# $$L_\text{sum} = -\frac{1}{N} \sum_i \sum_t A_i \log \pi_{i,t}, \qquad
# L_\text{mean} = -\frac{1}{N} \sum_i \frac{1}{T_i} \sum_t A_i \log \pi_{i,t}.$$
#
# GRPO also has PPO's clipped ratio and a KL penalty. We omit the penalty and take one gradient step
# per batch, so the ratio equals 1 and its gradient equals that of $\log \pi$.
#
# ### Exercise 4.3: both losses
#
# `log_probs` and `mask` are [response, token], and `advantages` is [response]. Padding must have no
# effect.


# %%
def compute_sum_loss(log_probs, advantages, mask):
    # BEGIN SOLUTION
    return -(advantages * (log_probs * mask).sum(1)).mean()
    # END SOLUTION


def compute_mean_loss(log_probs, advantages, mask):
    # BEGIN SOLUTION
    return -(advantages * (log_probs * mask).sum(1) / mask.sum(1)).mean()
    # END SOLUTION


marks.check("4.3", compute_sum_loss, compute_mean_loss)

# %% [markdown]
# ## 4. The exact mean of each estimator
#
# There are only $9^4 = 6{,}561$ possible groups of four. We can therefore enumerate them, weight
# each by its probability, and compute an estimator's mean without sampling noise.

# %%
GROUPS = torch.cartesian_prod(*[torch.arange(9)] * 4)  # [group, response] of outcomes
ESTIMATORS = {
    "RLOO": (compute_rloo_advantages, compute_sum_loss),
    "divided by length": (compute_rloo_advantages, compute_mean_loss),
    "divided by std": (compute_grpo_advantages, compute_sum_loss),
    "GRPO (both)": (compute_grpo_advantages, compute_mean_loss),
}


def compute_mean_gradient(theta, compute_advantages, compute_loss):
    """Return the expectation, over all groups, of the negative loss gradient at `theta`."""
    group_probabilities = compute_probabilities(theta)[GROUPS].prod(1, keepdim=True)
    weighted_advantages = group_probabilities * compute_advantages(REWARDS[GROUPS])
    # The loss is linear in the advantages, so responses with the same outcome can be merged.
    advantages = torch.bincount(GROUPS.flatten(), weighted_advantages.flatten()) * 9 / 4
    return -torch.func.grad(
        lambda parameters: compute_loss(compute_log_probs(parameters), advantages, MASK)
    )(theta)


theta = torch.ones(4)  # think with probability 0.73
exact_gradient = torch.func.grad(compute_value)(theta)
gradients = {
    name: compute_mean_gradient(theta, *estimator_functions)
    for name, estimator_functions in ESTIMATORS.items()
}
print(f"{'position':18}" + "".join(f"{position:8}" for position in range(4)))
for name, gradient in {"exact": exact_gradient, **gradients}.items():
    print(f"{name:18}" + "".join(f"{entry:8.4f}" for entry in gradient))

# %% [markdown]
# A positive entry increases the probability of `think` at that position. A constant factor only
# rescales the learning rate, so compare the signs, and the ratios between entries.
#
# **Question B.** Which estimator is unbiased? At this policy many long responses are truncated, so
# the exact gradient is negative at every position. Why does dividing by length weaken that signal
# most at the late positions?

# %% [markdown] tags=["answer"]
# *Answer.* Only RLOO: its baseline does not depend on the response's own tokens, and it weights
# every token equally. Dividing by length makes the penalty on each token of a long, failed response
# smaller than that on a short, failed one, and only long responses reach the late positions.

# %% [markdown]
# To test whether the bias changes the learned policy, we run gradient ascent on each expected
# gradient from $\theta = 0$. The gradient is normalised, so only its direction matters. With this
# fixed step size, a curve oscillates after convergence.


# %%
def train_with_expected_gradient(compute_advantages, compute_loss, update_count=200):
    """Return θ before each update."""
    thetas = [torch.zeros(4)]
    for _ in range(update_count - 1):
        gradient = compute_mean_gradient(thetas[-1], compute_advantages, compute_loss)
        thetas.append(thetas[-1] + 0.1 * gradient / gradient.norm())
    return thetas


figure, (value_axes, length_axes) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
values, lengths = {}, {}
for (name, estimator_functions), line_style in zip(
    ESTIMATORS.items(), ["-", "--", "-.", ":"], strict=True
):
    thetas = train_with_expected_gradient(*estimator_functions)
    values[name] = [compute_value(theta).item() for theta in thetas]
    lengths[name] = [(compute_probabilities(theta) @ LENGTHS).item() for theta in thetas]
    value_axes.plot(values[name], line_style, label=name)
    length_axes.plot(lengths[name], line_style)
value_axes.axhline(0.91, color="black", linewidth=0.8, label="the optimal policy")
value_axes.set(xlabel="update", ylabel="exact value J")
length_axes.set(xlabel="update", ylabel="mean response length")
figure.legend(loc="outside right center")
plt.show()

# %% [markdown]
# **Question C.** Which normalisation changes the policy that training converges to? Explain its
# response length with your numbers from exercise 4.1.

# %% [markdown] tags=["answer"]
# *Answer.* Dividing by the standard deviation. If all responses in a group are correct, or all are
# incorrect, the rewards differ only by the length penalty. The division amplifies that penalty
# about 100 times, so the policy converges to shorter, less accurate responses. Dividing by length
# changes the optimisation path here, but not the final policy.

# %% [markdown]
# This task is designed to amplify the effect. **Optional exercise:** set the length penalty to 0 in
# `REWARDS`, and rerun the cells. Which bias remains significant? The variant Dr. GRPO removes both
# normalisations.
#
# Before submitting, restart the kernel and run all the cells.

# %%
marks.report()
