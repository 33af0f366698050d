"""Run built labs at full size, and assert what their text states. This takes some minutes.

python labs/verify.py labs/built/teacher/lab1 ...
"""

import argparse
from pathlib import Path

import nbclient
import nbformat

# Assertions on each lab's stated experimental results, executed as the notebook's final cell.
CLAIMS = {
    "lab1": """
def compute_fraction(env, runs, predicate):
    return np.mean([predicate(exact.evaluate(env, run[-1])) for run in runs])

def is_stalling(result):
    return result.length > 50

def is_successful(result):
    return result.success_rate > 0.5

assert 0.05 < suboptimal_fractions[1] < suboptimal_fractions[4]
assert compute_fraction(grid_env, vanilla_runs, is_stalling) > 0.5
assert compute_fraction(grid_env, exact_runs, is_successful) == 1
assert compute_fraction(no_goal_env, no_goal_runs, is_stalling) == 1
vanilla_success_fraction = compute_fraction(grid_env, vanilla_runs, is_successful)
assert compute_fraction(grid_env, baseline_runs, is_successful) > vanilla_success_fraction
""",
    "lab2": """
overestimation_ratios = no_gamma_t_result.mean[2:6, 1] / evaluation.gradient[2:6, 1]
assert no_gamma_t_result.verdict == "no gamma^t"
assert 1 < overestimation_ratios[0] < overestimation_ratios[-1]
assert batch_mean_result.verdict == "rescaled" and abs(batch_mean_result.scale - 7 / 8) < 0.02
assert all(results_by_baseline.values())
no_baseline_variance, loo_variance, critic_variance, constant_variance = (
    result.variance for result in results_by_baseline.values()
)
assert critic_variance < loo_variance < no_baseline_variance
assert constant_variance > 2 * no_baseline_variance
assert squared_bias[-1] < squared_bias[0] / 100 and 0 < best_lambda[4] < best_lambda[64]
per_step_results = results_by_correction["each step's"]
per_episode_results = results_by_correction["the episode's"]
assert all(np.diff([np.linalg.norm(result.bias) for result in per_step_results]) > 0)
assert np.linalg.norm(per_episode_results[-1].bias) < 0.01
assert per_episode_results[-1].variance > 10 * per_step_results[-1].variance
natural_value, *vanilla_values = (values[-1] for values in ascent_curves.values())
assert natural_value > 0.72 and all(abs(value - 0.36) < 0.01 for value in vanilla_values)

def drop_diverged(rewards):
    return rewards[rewards[:, -100:].mean(axis=1) > -500]

converged_runs = [drop_diverged(rewards) for rewards in [baseline_runs, *vanilla_runs.values()]]
assert [len(rewards) < 100 for rewards in converged_runs] == [0, 1, 0, 0]
assert vanilla_runs[-12][:, -100:].mean() < -30 < -16 < vanilla_runs[-14][:, -100:].mean()
assert vanilla_runs[-14][:, -100:].mean() < vanilla_runs[-13][:, -100:].mean()
early_values = [rewards[:, 50:150].mean() for rewards in converged_runs]
assert early_values == sorted(early_values, reverse=True)
assert early_values[0] > -13 > -25 > early_values[2]
assert sum(train_agent(seed, 2**-9)[-1] == -1000 for seed in range(20)) >= 5
""",
    "lab3": """
early_values, late_values = (
    {name: values[name, steps] for name in variants} for steps in TIMESTEP_BUDGETS
)
assert late_values["textbook"].mean() + 30 < late_values["baseline"].mean()
assert late_values["baseline"].mean() < late_values["exploration"].mean()
assert early_values["batches"].mean() < early_values["baseline"].mean()
assert early_values["exploration"].mean() < early_values["baseline"].mean()
assert np.mean(late_values["exploration"] < 0) <= 0.05
assert early_values["λ = 0.8"].mean() > early_values["exploration"].mean() + 50
assert abs(late_values["λ = 0.8"].mean() - late_values["exploration"].mean()) < 10
assert np.median(early_values["8 epochs"]) > 75
assert np.mean(early_values["8 epochs"] < -50) > np.mean(early_values["clipping"] < -50)
assert np.mean(episode_rewards[-20:]) > 3 * np.mean(episode_rewards[:20])
""",
    "lab4": """
assert torch.allclose(gradients["RLOO"], exact_gradient, atol=1e-6) and all(exact_gradient < 0)
ratios = gradients["divided by length"] / exact_gradient
assert all(ratios < 1) and all(ratios.diff() < 0) and ratios[0] > 2 * ratios[-1]
for name in ESTIMATORS:
    is_unaffected = name in ("RLOO", "divided by length")
    assert (values[name][-1] > 0.905) == (lengths[name][-1] > 3.9) == is_unaffected
""",
}


def execute_notebook(
    directory: Path, final_cell: str = "", allow_errors: bool = False
) -> list[nbformat.NotebookNode]:
    """Run the notebook in `directory` in a kernel, and return its outputs."""
    notebook = nbformat.read(next(directory.glob("*.ipynb")), 4)
    notebook.cells.append(nbformat.v4.new_code_cell(final_cell))
    nbclient.NotebookClient(notebook, allow_errors=allow_errors).execute(cwd=directory)
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directories", nargs="+", type=Path)
    for directory in parser.parse_args().directories:
        print(f"{directory}: {execute_notebook(directory, CLAIMS[directory.name])[-1].text}")
