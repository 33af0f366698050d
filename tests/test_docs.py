"""The manual's Python examples run as written, and print what the manual says."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from minegrid_agents import REINFORCE

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK_SEPARATOR = "<next block>\n"


def extract_examples(page):
    """Return each Python block with its transcript: the text block that follows it, or ""."""
    pattern = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    return re.findall(pattern, page.read_text(), re.S | re.M)


def split_lines(text):
    return [line.rstrip() for line in text.strip("\n").splitlines()]


def matches_transcript(transcript, output):
    """`...` matches any lines if it is a line of its own, and otherwise any text in one line."""
    patterns = (
        r"(?:.*\n)*"
        if line.strip() == "..."
        else ".*".join(map(re.escape, line.split("..."))) + "\n"
        for line in split_lines(transcript)
    )
    return bool(re.fullmatch("".join(patterns), "\n".join(split_lines(output)) + "\n"))


def matches_comments(code, output):
    """Each `# prints X` comment must equal a whole line of `output`, in order."""
    remaining_lines = iter(split_lines(output))
    return all(expected in remaining_lines for expected in re.findall(r"# prints (.*)", code))


def run_python(*arguments, cwd):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=cwd, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.name)
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    examples = extract_examples(page)
    program = "".join(f"{code}\nprint({BLOCK_SEPARATOR!r}, end='')\n" for code, _ in examples)
    (tmp_path / "page.py").write_text(program)
    outputs = run_python("page.py", cwd=tmp_path).split(BLOCK_SEPARATOR)
    for (code, transcript), output in zip(examples, outputs[:-1], strict=True):
        assert not transcript or matches_transcript(transcript, output), output
        assert matches_comments(code, output), output


def test_transcript_mismatches_are_detected():
    assert any(transcript for page in PAGES for _, transcript in extract_examples(page))
    assert matches_transcript("a 1.5\n...\n", "a 1.5 \nb\nc\n")
    assert matches_transcript("a 1.5...\n", "a 1.51\n")
    assert not matches_transcript("a 1.5\n", "a 1.51\n")
    assert not matches_transcript("a 1.5...\n", "a 1.5\nb\n")


def test_comment_mismatches_are_detected():
    code = "print(x)  # prints 1.0\nprint(y)  # prints True\n"
    assert matches_comments(code, "1.0\nother\nTrue\n")
    for output in ("11.0\nTrue\n", "1.05\nTrue\n", "True\n1.0\n", "1.0\n"):
        assert not matches_comments(code, output)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist_in_the_repository(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_architecture_page_names_existing_files():
    file_names = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    packages = "gym_minegrid", "agents", "benchmarks", "minegrid_cli"
    paths = [*(ROOT / package).rglob("*.py") for package in packages]
    assert file_names
    assert [name for name in file_names if not any(path.match(name) for path in paths)] == []


def test_rl_zoo_trains_reinforce(tmp_path):
    script, config = ROOT / "examples/rl_zoo.py", ROOT / "examples/rl_zoo.yml"
    options = ["--algo", "reinforce", "--env", "MineGrid6x6-v0", "-n", "2000", "-f", "logs"]
    run_python(script, *options, "--conf-file", config, cwd=tmp_path)
    model = REINFORCE.load(tmp_path / "logs/reinforce/MineGrid6x6-v0_1/MineGrid6x6-v0.zip")
    assert model.num_timesteps >= 2000
