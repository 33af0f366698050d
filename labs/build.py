"""Make the teacher's and the student's notebooks from the solutions in this directory.

    python labs/build.py [DIRECTORY]

The student's copy differs from the solution only where the solution says so:

- the lines from `# BEGIN SOLUTION` to `# END SOLUTION` become a blank, or, if they include
  `# PLANTED INSTEAD`, the commented lines after that;
- a line `name = value  # SOLUTION` becomes `name = ...`;
- a Markdown cell with the tag `answer` becomes an empty answer cell.
"""

import argparse
import re
from pathlib import Path

import jupytext
import nbformat

SOURCE_DIRECTORY = Path(__file__).parent
# Maps each lab to its notebook and the files that the notebook imports.
LABS = {
    "lab1": ["lab1_reinforce.py", "rollouts.py"],
    "lab2": ["lab2_bias_and_variance.py"],
    "lab3": ["lab3_ppo.py", "rollouts.py", "ppo.py"],
    "lab4": ["lab4_grpo.py"],
}
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}

SOLUTION_BLOCK = re.compile(r"^( *)# BEGIN SOLUTION\n(.*?)^\1# END SOLUTION$", re.M | re.S)
SOLUTION_LINE = re.compile(r"^( *\w+ = ).*  # SOLUTION$", re.M)
MARKER_PATTERN = re.compile(r"#.*(SOLUTION|PLANTED).*")


def _replace_solution(block: re.Match[str]) -> str:
    indent, body = block.groups()
    solution, is_planted, planted_code = body.partition(f"{indent}# PLANTED INSTEAD\n")
    if marker := MARKER_PATTERN.search(solution):
        raise ValueError(f"a solution has {marker[0]!r} inside it; is an END SOLUTION missing?")
    if is_planted:
        return re.sub(r"^( *)# ", r"\1", planted_code, flags=re.M).rstrip("\n")
    return f"{indent}raise NotImplementedError  # your code goes here"


def remove_solutions(code: str) -> str:
    """The code as the student gets it. A marker that is mistyped is an error, and not a leak."""
    code = SOLUTION_LINE.sub(
        r"\1...  # your answer goes here", SOLUTION_BLOCK.sub(_replace_solution, code)
    )
    if marker := MARKER_PATTERN.search(code):
        raise ValueError(f"the marker {marker[0]!r} is mistyped, or is unmatched")
    return code


def make_notebook(source: Path, for_student: bool) -> nbformat.NotebookNode:
    """A notebook with no outputs, and no Jupytext metadata that would tie it to the solution."""
    notebook = jupytext.read(source, fmt="py:percent")
    notebook.metadata = {"kernelspec": KERNEL}
    for cell_index, cell in enumerate(notebook.cells):
        tags = cell.metadata.get("tags", [])
        cell.id, cell.metadata = f"cell-{cell_index}", {"tags": tags} if tags else {}
        if for_student:
            cell.source = "*Your answer:*" if "answer" in tags else remove_solutions(cell.source)
    return notebook


def build_labs(output_directory: Path) -> None:
    """Write `teacher/lab1`, `student/lab1` and so on. Each has all the files that its lab needs."""
    for audience in ("teacher", "student"):
        for lab, (source, *support_files) in LABS.items():
            directory, for_student = output_directory / audience / lab, audience == "student"
            (directory / "marking").mkdir(parents=True, exist_ok=True)
            notebook = make_notebook(SOURCE_DIRECTORY / source, for_student)
            nbformat.write(notebook, (directory / source).with_suffix(".ipynb"))
            for name in ("marking/__init__.py", f"marking/{lab}.py", *support_files):
                code = (SOURCE_DIRECTORY / name).read_text("utf-8")
                code = remove_solutions(code) if for_student else code
                (directory / name).write_text(code, "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", nargs="?", type=Path, default=SOURCE_DIRECTORY / "built")
    output_directory = parser.parse_args().directory
    build_labs(output_directory)
    print(f"Hand out the directories in {output_directory / 'student'}.")
    print(f"The solutions are in {output_directory / 'teacher'}.")
