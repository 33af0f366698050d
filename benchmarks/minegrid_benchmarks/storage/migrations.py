"""Upgrades of stored runs, plans and settings. They are applied on reading; no file is changed."""

import re
from dataclasses import replace
from typing import Any

from gym_minegrid.env_resolver import DEFAULT_MAX_EPISODE_STEPS, MDP_ID, EnvDefinition
from minegrid_benchmarks.jobs import Job, Settings

FORMAT = 3

# REINFORCE settings that runs of formats 1 and 2 used but did not record. When a setting is added
# or a default of None changes, add its previous value here.
IMPLICIT_REINFORCE_SETTINGS: Settings = {
    "max_grad_norm": None,
    "novelty_coef": 0.0,
    "learning_rate_decay": 0.0,
    "embedding_scale": 0.0,
}
# REINFORCE's default learning rates in format 1, by policy name.
FORMAT_1_RATES = {
    "MlpPolicy": {"learning_rate": 1e-3, "critic_rate": 0.1},
    "MultiInputPolicy": {"learning_rate": 1e-3, "critic_rate": 0.1},
    "CnnPolicy": {"learning_rate": 3e-4, "critic_rate": 0.1},
    "TabularPolicy": {"learning_rate": 1.0, "critic_rate": 0.3},
}


def migrate_settings(table: dict[str, Any]) -> dict[str, Any]:
    """Return `table`, or any nesting of tables, with REINFORCE's removed schedule replaced."""
    table = {
        key: migrate_settings(value) if isinstance(value, dict) else value
        for key, value in table.items()
    }
    if table.get("ent_schedule") == "anneal-each-call":  # equivalent within one `learn` call
        table["ent_schedule"] = "anneal"
    return table


def migrate_header(header: dict[str, Any], version: int) -> dict[str, Any]:
    """Return a run file's header in the current format."""
    header = migrate_settings(header)
    settings = header["settings"]
    if version == 1 and settings and header["job"]["algorithm"]["cls"].endswith(":REINFORCE"):
        # An env without an exact optimum may have image observations, so its default policy is
        # resolved when the model is built.
        policy = settings.get("policy", "" if header["optimum"] is None else "MlpPolicy")
        settings = FORMAT_1_RATES.get(policy, {}) | settings
    if version <= 2 and "episodes_per_update" in settings:  # REINFORCE or a subclass
        settings = IMPLICIT_REINFORCE_SETTINGS | settings
    return header | {"job": migrate_job(header["job"], version), "settings": settings}


def migrate_job(job: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the JSON of a job in the current format."""
    if version == 1:  # format 1 records the user's setting names only in the origin
        override_clauses = re.findall(
            r"; then (.+?) (?:from ([^;]+)|changed)", job["algorithm"]["origin"]
        )
        setting_sources = {
            name: file or "--set" for names, file in override_clauses for name in names.split(", ")
        }
        job = job | {"algorithm": job["algorithm"] | {"chosen": setting_sources}}
    return job | {"schedule": "uniform"} if version <= 2 else job


def migrate_env(env: EnvDefinition) -> EnvDefinition:
    """Add the horizon that FiniteMDP-v0 was registered with in formats 1 and 2."""
    if env.plain_id != MDP_ID or "max_episode_steps" in env.get_arguments():
        return env
    return replace(env, options=env.options | {"max_episode_steps": 200})


def adapt_env(env: EnvDefinition, stored_jobs: list[Job]) -> EnvDefinition:
    """Skip the MDP checks added since format 2, if a stored job on `env` predates them."""
    is_legacy = any(job.env.label == env.label and not job.env.is_strict for job in stored_jobs)
    return replace(env, is_strict=False) if is_legacy else env


def adapt_job(job: Job, stored_job: Job) -> Job:
    """Give `job` the earlier default horizon of an MDP, if a stored job on that MDP has it."""
    horizon = {"max_episode_steps": DEFAULT_MAX_EPISODE_STEPS}
    is_legacy = stored_job.schedule == "uniform"
    if is_legacy and job.has_default_horizon and horizon.items() <= stored_job.env.options.items():
        return replace(job, env=replace(job.env, options=job.env.options | horizon))
    return job
