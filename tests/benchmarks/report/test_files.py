"""The report's files, and its page in a browser."""

import base64
import csv
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from gym_minegrid import exact
from gym_minegrid.env_resolver import EnvDefinition
from minegrid_benchmarks.analysis.summary import summarise_runs
from minegrid_benchmarks.config.catalogue import Catalogue
from minegrid_benchmarks.report import algorithms, figures, sections, tables, write_report
from minegrid_benchmarks.runs import Run

FAST_CURVE, SLOW_CURVE = [0, 100, 100, 100, 100], [0, 0, 0, 0, 100]
GRID_ENV = EnvDefinition("grid", "MineGrid6x6-v0")
MARKUP_NAME = """=1+1 </script><b id='x'>"$\\x$|_% #ffffff"""


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.downloads, self.text = [], [], {}, ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]
        if name := dict(attributes).get("download"):
            self.downloads[name] = base64.b64decode(dict(attributes)["href"].partition(",")[2])

    def handle_data(self, data):
        self.text += data


def read_csv(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_names_are_escaped_and_the_page_is_self_contained(fake_run, tmp_path):
    label = "../<blink>"
    write_report(
        [fake_run(FAST_CURVE, MARKUP_NAME, label=label), fake_run(SLOW_CURVE, label=label)],
        tmp_path,
    )
    page = ParsedPage((tmp_path / "report.html").read_text())
    assert (page.tags.count("script"), {"blink", "link"} & set(page.tags)) == (1, set())
    assert MARKUP_NAME in page.text
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert [row["algo"] for row in read_csv(tmp_path / "runs.csv")] == [f"'{MARKUP_NAME}", "a"]
    assert r"""\<b id='x'\>"\$\\x\$\|\_%""" in (tmp_path / "table.md").read_text()
    assert r"\$\textbackslash{}x\$\textbar{}\_\%" in (tmp_path / "table.tex").read_text()
    [chart] = tmp_path.glob("figures/*-steps.svg")
    assert MARKUP_NAME in ElementTree.parse(chart).getroot().itertext()
    pdfs = list(tmp_path.glob("figures/*.pdf"))
    assert len(pdfs) == len(list(tmp_path.glob("figures/*.svg"))) == 4
    assert all(b"/Subtype /Image" not in pdf.read_bytes() for pdf in pdfs)
    other_files = (path for path in tmp_path.rglob("*.*") if path.suffix != ".html")
    assert page.downloads == {path.name: path.read_bytes() for path in other_files}


def test_curves_csv_has_every_checkpoint(fake_run, tmp_path, no_charts):
    write_report([fake_run([0, 40, 100], seed=3)], tmp_path)
    curve_records = read_csv(tmp_path / "curves.csv")
    assert [(row["seed"], row["steps"], row["regret"]) for row in curve_records] == [
        ("3", "0", "100.0"),
        ("3", "2000", "60.0"),
        ("3", "4000", "0.0"),
    ]


def test_latex_splits_wide_tables_and_labels_each(fake_run):
    runs = [fake_run([0, -1234567 * seed, 100], "x" * 40, seed) for seed in range(8)]
    section = sections.build_env_section(summarise_runs(runs)[0])
    latex = tables.format_latex(section)
    column_counts = list(map(len, re.findall(r"\\begin\{tabular\}\{l(r+)\}", latex)))
    assert len(column_counts) > 2
    assert max(column_counts) < sum(column_counts) == len(section.headings)
    label = f"tab:{section.label}"
    continuation_labels = [
        f"{label}:{part_number}" for part_number in range(2, len(column_counts) + 1)
    ]
    assert re.findall(r"\\label\{(.*?)\}", latex) == [label, *continuation_labels]
    assert not re.search("resizebox|scriptsize|tiny", latex)


def test_styles_are_stable_across_reports_and_distinct_within_one(fake_run):
    def get_colours(names):
        styles = algorithms.assign_styles(
            summarise_runs(fake_run(FAST_CURVE, name) for name in names)
        )
        return {name: style["color"] for name, style in styles.items()}

    names = Catalogue(tuned=False).names
    assert set(names) <= set(algorithms.BUILTIN_ALGORITHMS)
    colours = get_colours([*names, "custom", "ppo-default"])
    assert colours.pop("ppo-default") == colours["ppo"]
    assert len(set(colours.values())) == len(colours)
    assert all(get_colours([name]) == {name: colours[name]} for name in names)


def test_regret_chart_has_a_band_and_shows_early_checkpoints(fake_run):
    runs = [fake_run([0, 10 * seed, 90, 90, 90], seed=seed) for seed in range(5)]
    steps = {"steps": np.array([0.0, 4, 40, 400, 4000])}
    envs = summarise_runs(replace(run, curves=run.curves | steps) for run in runs)
    chart = figures.draw_env_charts(envs[0], algorithms.assign_styles(envs))[0]
    assert chart.stem.endswith("-regret")
    assert chart.tooltips[0][2:] == ("4 steps", [(0, "80.0 (70.0 to 90.0)")])
    x = {tooltip.title: tooltip.x for tooltip in chart.tooltips}
    assert x["40 steps"] - x["4 steps"] == pytest.approx(x["4,000 steps"] - x["400 steps"], abs=0.3)
    assert b"opacity: 0.13" in chart.svg


def test_page_describes_the_env_with_its_options(scored_run, tmp_path, no_charts):
    env = replace(GRID_ENV, options={"mine_reward": -200, "slip": 0.1, "max_episode_steps": 50})
    write_report([scored_run(env, np.full((36, 4), 0.25))], tmp_path)
    text = ParsedPage((tmp_path / "report.html").read_text()).text
    for expected in ("Mine: -200", "Goal: +100", "Lightning: +5, once", "has reward -1."):
        assert expected in text
    assert "probability 0.1." in text
    assert "truncated at 50 steps" in text


def test_page_shows_tracebacks_and_descriptions(fake_run, tmp_path, no_charts):
    custom_run = replace(fake_run(FAST_CURVE, "custom"), description="A2C with <b>decay</b>.")
    variant_run = fake_run(FAST_CURVE, "wide")
    job = replace(variant_run.job, algorithm=replace(variant_run.job.algorithm, base="ppo"))
    traceback = 'Traceback:\n  File "custom.py", line 7, in <module>\nKeyError: 1'
    failed_run = Run(replace(custom_run.job, seed=5), "failed", "KeyError: 1", traceback=traceback)
    write_report(
        [custom_run, failed_run, replace(variant_run, job=job), fake_run(FAST_CURVE, "dqn")],
        tmp_path,
    )
    text = ParsedPage((tmp_path / "report.html").read_text()).text
    assert traceback in text
    assert "Failed seeds: 5" in text
    assert "custom: A2C with <b>decay</b>." in text
    assert "wide: A variant of ppo." in text
    assert "dqn: Stable-Baselines3's deep Q-network" in text


def test_page_lists_learning_rates_networks_and_optimizers(minegrid, no_charts):
    options = "--algo reinforce-textbook --algo a2c --algo dqn --algo q-learning"
    assert minegrid(f"compare --env Corridor7-v0 {options} --steps 20 --seeds 1").exit_code == 0
    blocks = Path("results/report.html").read_text().split("<details>")[1:]
    textbook_text, a2c_text, dqn_text, q_learning_text = (
        ParsedPage(block).text for block in blocks
    )
    assert "learning_rate=" in textbook_text
    assert "Linear(7, 128), ReLU, Linear(128, 128), ReLU, Linear(128, 2)" in textbook_text
    assert "Linear(7, 64), Tanh" in a2c_text
    assert ("Adam(" in textbook_text, "RMSprop(" in a2c_text, "Adam(" in dqn_text) == (
        True,
        True,
        True,
    )
    assert "policy: q 7×2" in q_learning_text
    assert "policy:" not in textbook_text + a2c_text + dqn_text


@pytest.fixture
def env_results(scored_run, tmp_path):
    """Write a report of three algorithms. The first one stalls until truncation."""
    optimal_policy = exact.solve(GRID_ENV.make()).policy
    policies = {
        MARKUP_NAME: np.tile([1.0, 0, 0, 0], (36, 1)),
        "variant-a": optimal_policy,
        "variant-b": 0.999 * optimal_policy + 0.001 / 4,
    }
    runs = []
    for name, policy in policies.items():
        run = scored_run(GRID_ENV, policy, name, seconds=0.01234)
        runs += [replace(run, job=replace(run.job, seed=seed)) for seed in range(100, 108)]
    write_report(runs, tmp_path / "results")
    (tmp_path / "results/report.html").rename(tmp_path / "report.html")
    return summarise_runs(runs)[0]


@pytest.fixture
def page(env_results, tmp_path):
    chromium = shutil.which("chromium")
    assert chromium, "this test requires chromium on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, errors, requests = browser.new_context(offline=True).new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        yield page
        browser.close()
    assert errors == []
    assert all(url.startswith(("file:", "data:")) for url in requests)


def check_charts(page):
    steps_chart, seeds_chart = page.locator(".chart").nth(1), page.locator(".chart").last
    axes = steps_chart.locator(".axes_1 > g").first
    axes.hover(position={"x": axes.bounding_box()["width"] - 3, "y": 40}, force=True)
    assert page.locator("#tooltip b").inner_text() == "4,000 steps"
    assert page.locator("#tooltip li").all_inner_texts()[:2] == [
        f"{MARKUP_NAME}: -63.4",
        "variant-a: 94.1",
    ]
    assert page.locator("#x").count() == 0

    steps_chart.get_by_role("button", name="variant-b").click()
    highlighted_series = page.locator(".chart [class^=series-]:not(.dimmed)").all()
    assert {element.get_attribute("class") for element in highlighted_series} == {"series-2"}
    steps_chart.get_by_role("button", name="variant-b").press("Enter")
    assert page.locator(".dimmed").count() == 0

    seeds_chart.locator(".series-1 use").first.hover(force=True)
    assert page.locator("#tooltip").inner_text() == "Seed 100\nvariant-a: 94.1"


def check_playback(page):
    stalled_rollout, optimal_rollout = (
        page.locator(".rollout").first,
        page.locator(".rollout").nth(1),
    )
    assert (
        optimal_rollout.locator("output").inner_text()
        == "Step 10, total reward 103: reached the goal"
    )
    optimal_rollout.get_by_role("slider").fill("5")
    assert optimal_rollout.locator("output").inner_text() == "Step 5, total reward 1"
    assert optimal_rollout.locator('.pickup[opacity="0"]').count() == 1

    page.clock.install()
    page.clock.pause_at(4e9)
    stalled_rollout.get_by_role("button", name="Play").click()
    page.clock.run_for(610)
    stalled_rollout.get_by_role("button", name="Pause").click()
    page.clock.run_for(5000)
    assert stalled_rollout.locator("output").inner_text() == "Step 10, total reward -10"
    page.clock.resume()


def check_themes(page):
    for scheme, foreground, background in [
        ("light", "rgb(27, 31, 36)", "rgb(255, 255, 255)"),
        ("dark", "rgb(230, 233, 237)", "rgb(21, 25, 30)"),
    ]:
        page.emulate_media(color_scheme=scheme)
        label, body = page.locator(".chart text").first, page.locator("body")
        assert label.evaluate("element => getComputedStyle(element).fill") == foreground
        assert body.evaluate("element => getComputedStyle(element).backgroundColor") == background


def check_a4_print(page, env_results, pdf_path):
    page.pdf(path=pdf_path, prefer_css_page_size=True)
    text = subprocess.check_output(["pdftotext", "-layout", pdf_path, "-"], encoding="utf-8")
    seed_rows = sections.build_seed_rows(env_results, env_results.algorithms[-1])
    for row in (sections.build_env_section(env_results).rows | seed_rows).values():
        assert re.search(" +".join(re.escape(cell.text) for cell in row.values()) + "\n", text)
    normalised_text = " ".join(text.split())
    assert normalised_text.count("Step 100, total reward -100") == 1
    assert normalised_text.count("Step 10, total reward 103") == 2


def test_page_in_a_browser(page, env_results, tmp_path):
    check_charts(page)
    check_playback(page)
    with page.expect_download() as download:
        page.locator('[download="curves.csv"]').click()
    assert download.value.path().read_bytes() == (tmp_path / "results/curves.csv").read_bytes()
    check_themes(page)
    check_a4_print(page, env_results, tmp_path / "report.pdf")
    page.set_viewport_size({"width": 390, "height": 800})
    page.locator(".results .scroll.overflows").wait_for()
    assert page.locator("html").evaluate("element => element.scrollWidth") == 390
