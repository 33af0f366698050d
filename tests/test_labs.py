"""The labs: solutions pass, and blanks and common mistakes fail."""

import json
import linecache
import re
import runpy
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from unittest import mock

import nbformat
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gym_minegrid.testing import check_trainer

ROOT = Path(__file__).parent.parent
BUILD_NAMESPACE = runpy.run_path(ROOT / "labs/build.py")
VERIFY_NAMESPACE = runpy.run_path(ROOT / "labs/verify.py")
EXERCISE_COUNTS = {"lab1": 7, "lab2": 6, "lab3": 5, "lab4": 3}
# The `parameters` cell of each lab, with reduced values. labs/verify.py uses the full values.
SMALL_PARAMETERS = """
CORRIDOR_RUNS = GRID_RUNS = EXACT_RUNS = RUN_COUNT = SEED_COUNT = 1
BATCH_COUNT, CARTPOLE_STEPS = 100, 512
"""


def read_cells(directory):
    (path,) = Path(directory).glob("*.ipynb")
    return json.loads(path.read_text("utf-8"))["cells"]


def read_code(directory):
    return [
        SMALL_PARAMETERS
        if "parameters" in cell["metadata"].get("tags", [])
        else "".join(cell["source"])
        for cell in read_cells(directory)
        if cell["cell_type"] == "code"
    ]


def run_cells(cells, namespace):
    """Run code as a kernel would, where `inspect` can find it. Figures are made but not drawn."""
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    for code in cells:
        name = f"<cell {hash(code)}>"
        linecache.cache[name] = len(code), None, code.splitlines(keepends=True), name
        with mock.patch.object(plt, "show", plt.close):
            exec(compile(code, name, "exec"), namespace)
    return namespace


@pytest.fixture(scope="module")
def lab_directory(tmp_path_factory):
    BUILD_NAMESPACE["build_labs"](output_directory := tmp_path_factory.mktemp("labs"))
    return output_directory


@pytest.fixture
def enter_lab(monkeypatch):
    """Change to a lab's directory, and unload its modules at teardown."""

    def enter_lab(directory):
        monkeypatch.chdir(directory)
        monkeypatch.syspath_prepend(directory)

    yield enter_lab
    for name in list(sys.modules):
        if name.partition(".")[0] in ("marking", "rollouts", "my_parts"):
            del sys.modules[name]


def get_exercises(cells):
    return {match[1]: code for code in cells if (match := re.search(r'marks.check\("(.*?)"', code))}


# Maps each exercise to (solution fragment, incorrect replacement, expected hint) cases.
MISTAKES = {
    "1.1": [
        ("[0.2916, 0.324, 0.36, 0.4]", "[0.4, 0.36, 0.324, 0.2916]", "reverse order"),
        ("0.5 * 0.2916 - 0.5 * 0.36", "-0.18", "not right at index 1. .* s2 twice"),
        ("[0.2916, 0.324, 0.36, 0.4]", "0.2916", r"should have shape \(4,\)"),
        ("[0.2916, 0.324, 0.36, 0.4]", "'no idea'", "made of numbers"),
        ("[0.2916, 0.324, 0.36, 0.4]", "[0.29, 0.32, 0.36, 0.4]", "rounded"),
    ],
    "1.2": [
        ("gamma * next_return", "next_return", "discount is not applied"),
        ("gamma * next_return", "0.9 * next_return", "yours is"),
        ("reversed(range(len(rewards)))", "range(len(rewards))", "not those before it"),
        ("np.zeros(len(rewards))", "np.zeros_like(rewards)", "only integers"),
        ("np.zeros(len(rewards))", "np.asarray(rewards, float)", "in a new array"),
        ("return returns\n", "returns\n", "`return` missing"),
    ],
    "1.3": [
        ("theta_update[state] +=", "theta_update[state] =", "visited twice"),
        ("action - p_right[state]", "p_right[state] - action", "sign"),
        ("action - p_right[state]", "action - 0.5", "after a right step"),
        ("return theta_update", "return theta + theta_update", "change alone"),
        ("return theta_update", "return list(theta_update)", "NumPy array"),
    ],
    "1.4": [
        ("nn.Linear(128, 4)", "nn.Linear(128, 4), nn.Softmax(-1)", "last layer"),
        (" nn.ReLU(),", "", "ReLU between"),
        ("128", "64", "sizes"),
    ],
    "1.5": [
        (".sum()", ".mean()", "Sum over the steps"),
        ("return -", "return ", "minus sign"),
        ("log_softmax(-1)", "softmax(-1)", "π where it needs log π"),
        ("log_softmax(-1)", "log_softmax(0)", "over the actions"),
        ("weights * log_probs", "weights[:, None] * log_probs", "one shape"),
        (".sum()", ".sum().item()", "no gradient"),
    ],
    "1.6": [
        ("optimizer.zero_grad()", "", "second call .* Clear it"),
        ("optimizer.step()", "", "No parameter changed"),
    ],
    "1.7": [
        ("-(1 - 0.99**100) / (1 - 0.99)", "-100", "discounted"),
        ("** 100 ", "** 10 ", "All 100 episodes"),
        ("** 100 ", "** 100 * 100 ", "percentage"),
    ],
    "2.1": [
        ("GAMMA ** np.arange(len(episode.rewards)) * ", "", r"by γ\^t"),
        ("np.arange(len(episode.rewards))", "np.arange(1, len(episode.rewards) + 1)", "t = 0"),
    ],
    "2.2": [
        ("len(total_rewards) - 1", "len(total_rewards)", "batch size minus 1"),
        ("len(total_rewards) - 1", "2", "any size"),
    ],
    "2.3": [("gamma * lam", "lam", "by λ in place of γλ")],
    "2.4": [
        ("np.prod(", "(", "own ratio"),
        (
            "policy[indices] / behaviour_policy[indices]",
            "behaviour_policy[indices] / policy[indices]",
            "not μ/π",
        ),
    ],
    "2.5": [
        (", out=np.zeros_like(gradient), where=occupancy > 0", "", "divided by 0"),
        ("visitation_counts[:, None] * policy", "policy", "both"),
    ],
    "2.6": [
        ("- t) - w", "- t - 1) - w", "−1, not 0"),
        ("-(len(actions) - t)", "-(t + 1)", "in that order"),
        ("action - compute_sigmoid(theta)", "action - 0.5", "after a right step"),
    ],
    "3.1": [
        ("gamma * next_values", "gamma * next_values * (1 - truncated)", r"FAULT \(time limit"),
        (" * (1 - truncated)", "", r"FAULT \(trace leak"),
    ],
    "3.2": [
        ("[2.2, 0, 1, -3, 0]", "[2.2, 0, 0, 0, 0]", "opposite to"),
        ("[2.2, 0, 1, -3, 0]", "[2.2, 2.4, 1, -3, -1.6]", "flat"),
    ],
    "3.3": [("torch.minimum", "torch.maximum", "the max of"), (".mean()", ".sum()", "the mean")],
    "3.4": [("option_overrides = {", "option_overrides = {} and {", "16 are needed")],
    "4.1": [("0.97 - 0.96", "0.0075", "leaves out"), ("/ 0.005", "/ 0.00433", "by n − 1")],
    "4.2": [
        ("return rewards - baselines", "return baselines", "not the baselines"),
        ("rewards.mean(1, keepdim=True)", "rewards.mean()", "Each row is one group"),
        ("rewards.std(", "rewards.var(", "not the variance"),
        (" + 1e-6", "", "divides by 0"),
    ],
    "4.3": [
        ("(log_probs * mask)", "log_probs", "Padding is included"),
        ("mask.sum(1)", "mask.shape[1]", "padded length"),
        ("return -", "return ", "minus sign"),
        ("log_probs * mask", "log_probs.detach() * mask", "no gradient"),
    ],
}


@pytest.mark.parametrize("lab", EXERCISE_COUNTS)
def test_solutions_pass_and_blanks_and_mistakes_fail(lab, lab_directory, enter_lab):
    enter_lab(lab_directory / "teacher" / lab)
    # Skip lab 1's experiments and exercise 3.5, which separate tests cover.
    cells = [code for code in read_code(".") if not re.search(r'\w_RUNS\)|check\("3.5', code)]
    sys.modules["rollouts"] = mock.Mock()  # other tests cover episode rendering
    with mock.patch("gym_minegrid.testing.result.failed_results", []):  # labs plot biased results
        namespace = run_cells(cells, {})
    solutions, blank_cells = (
        get_exercises(cells),
        get_exercises(read_code(lab_directory / "student" / lab)),
    )
    marks, error_type = namespace["marks"], sys.modules["marking"].IncorrectAnswer
    assert (
        list(blank_cells)
        == list(marks.passed)
        == [f"{lab[-1]}.{n + 1}" for n in range(len(blank_cells))]
    )
    assert len(blank_cells) == EXERCISE_COUNTS[lab]

    for exercise_number, solution in solutions.items():
        assert marks.passed[exercise_number]
        with pytest.raises(error_type, match=f"{exercise_number} still has a blank"):
            run_cells([blank_cells[exercise_number]], dict(namespace))
        assert not marks.passed[exercise_number]
        for original_code, replacement, hint in MISTAKES[exercise_number]:
            assert original_code in solution
            with pytest.raises(error_type, match=hint):
                run_cells([solution.replace(original_code, replacement)], dict(namespace))


def test_lab_4_results_match_documented_claims(lab_directory, enter_lab):
    enter_lab(lab_directory / "teacher/lab4")
    run_cells([*read_code("."), VERIFY_NAMESPACE["CLAIMS"]["lab4"]], {})


def test_an_exception_is_traced_to_the_students_line(lab_directory, enter_lab):
    enter_lab(lab_directory / "student/lab1")
    cells = read_code(".")
    failing_cell = get_exercises(cells)["1.2"].replace("raise NotImplementedError", "rewards[99]")
    with pytest.raises(IndexError) as exc_info:
        run_cells([cells[0], failing_cell], {})
    assert exc_info.traceback[-1].name == "compute_returns_to_go"
    assert not any(str(entry.path).endswith("lab1.py") for entry in exc_info.traceback)


@pytest.mark.parametrize(
    ("audience", "expected_fault_kinds"), [("student", ["reset observation"]), ("teacher", [])]
)
def test_check_trainer_finds_only_the_planted_bug(
    audience, expected_fault_kinds, lab_directory, enter_lab
):
    enter_lab(lab_directory / audience / "lab3")
    solutions = get_exercises(read_code(lab_directory / "teacher/lab3"))
    sources = [
        solutions[exercise_number].partition("marks.check")[0] for exercise_number in ("3.1", "3.3")
    ]
    Path("my_parts.py").write_text("\n".join(["import numpy as np, torch", *sources]), "utf-8")
    train = runpy.run_path("ppo.py")["train"]
    Path("my_parts.py").unlink()
    result = check_trainer(lambda env_id: train(env_id, 0.9, 15_000, seed=0), 0.9, method="trace")
    assert [fault.kind for fault in result.faults] == expected_fault_kinds
    assert result.passed == (not expected_fault_kinds)


def resolve_dependencies(requirements):
    """The names of the distributions that pip would install for these requirements."""
    resolved_extras, pending_requirements = (
        set(),
        [(Requirement(text), "") for text in requirements],
    )
    while pending_requirements:
        requirement, extra_name = pending_requirements.pop()
        if not requirement.marker or requirement.marker.evaluate({"extra": extra_name}):
            for name_and_extra in {
                (canonicalize_name(requirement.name), e) for e in {"", *requirement.extras}
            } - resolved_extras:
                resolved_extras.add(name_and_extra)
                pending_requirements += [
                    (Requirement(text), name_and_extra[1])
                    for text in metadata.requires(name_and_extra[0]) or []
                ]
    return {name for name, _ in resolved_extras}


def test_lab_1_runs_on_the_plain_install_and_the_labs_extra(lab_directory):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    allowed_distributions = resolve_dependencies(
        project["dependencies"] + project["optional-dependencies"]["labs"]
    )
    blocked_modules = {"minegrid_agents", "minegrid_benchmarks"} | {
        module
        for module, distributions in metadata.packages_distributions().items()
        if {*allowed_distributions, project["name"]}.isdisjoint(
            map(canonicalize_name, distributions)
        )
    }
    assert {"stable_baselines3", "numba", "pandas"} <= blocked_modules
    block_imports = f"import sys; sys.modules.update(dict.fromkeys({blocked_modules}))"
    program = [
        block_imports,
        "import matplotlib; matplotlib.use('agg')",
        *read_code(lab_directory / "teacher/lab1"),
    ]
    process = subprocess.run(
        [sys.executable, "-X", "utf8", "-"],
        input="\n".join(program),
        cwd=lab_directory / "teacher/lab1",
        capture_output=True,
        encoding="utf-8",
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.endswith("7 of 7 exercises passed.\n")


@pytest.mark.parametrize("lab", EXERCISE_COUNTS)
def test_the_students_copy_holds_no_solution(lab, lab_directory):
    teacher_cells, student_cells = (
        read_cells(lab_directory / audience / lab) for audience in ("teacher", "student")
    )
    student_text = "".join("".join(cell["source"]) for cell in student_cells)
    student_text += "".join(
        path.read_text("utf-8") for path in (lab_directory / "student" / lab).rglob("*.py")
    )
    assert not re.search(r"SOLUTION|PLANTED|\*Answer", student_text)
    assert not any(cell.get("outputs") for cell in student_cells)

    teacher_text = "".join("".join(cell["source"]) + "\n" for cell in teacher_cells)
    blocks = re.findall(r"BEGIN SOLUTION\n(.*?)\n *# END", teacher_text, re.S)
    solutions = blocks + re.findall(r"(.*)  # SOLUTION", teacher_text)
    assert len(solutions) >= EXERCISE_COUNTS[lab] - 1
    assert [solution for solution in solutions if solution in student_text] == []
    assert (
        student_text.count("*Your answer:*")
        == teacher_text.count("**Question")
        == teacher_text.count("*Answer.*")
    )
    nbformat.validate(nbformat.read(next((lab_directory / "student" / lab).glob("*.ipynb")), 4))


@pytest.mark.parametrize(
    "code",
    [
        "# BEGIN SOLUTION\nx = 1",
        "#BEGIN SOLUTION\nx = 1\n# END SOLUTION",
        "# BEGIN SOLUTION\nx = 1\n# BEGIN SOLUTION\ny = 2\n# END SOLUTION",
        "x[0] = 1  # SOLUTION",
    ],
)
def test_a_mistyped_marker_stops_the_build(code):
    with pytest.raises(ValueError, match="SOLUTION"):
        BUILD_NAMESPACE["remove_solutions"](code)


def test_an_unmodified_copy_gets_no_marks_in_a_kernel(lab_directory):
    outputs = VERIFY_NAMESPACE["execute_notebook"](
        lab_directory / "student/lab2", allow_errors=True
    )
    first_error = next(output for output in outputs if output.output_type == "error")
    assert first_error.traceback == ["✗ Exercise 2.1 still has a blank to fill in."]
    assert outputs[-1].text.startswith("0 of 6 exercises passed. Still to do: ")
