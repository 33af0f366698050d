"""Resolves names to jobs, using the built-in presets and the user's TOML overrides."""

import json
import tokenize
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gym_minegrid.env import get_max_episode_steps
from gym_minegrid.env_model import UnsolvableError, read_env
from gym_minegrid.env_resolver import (
    DEFAULT_MAX_EPISODE_STEPS,
    MAP_ID,
    MDP_ID,
    EnvDefinition,
    resolve_env,
)
from gym_minegrid.mdp.model import DEFAULT_TRUNCATION
from gym_minegrid.validation import format_suggestion, validate_choice, validate_int
from minegrid_benchmarks.config.objects import (
    attach_registration,
    digest_user_modules,
    list_imports,
)
from minegrid_benchmarks.config.schema import (
    MAX_STEPS,
    ORIGIN_KEYS,
    AlgorithmTable,
    Config,
    EnvTable,
    SearchSpace,
    parse_assignments,
    read_config,
)
from minegrid_benchmarks.jobs import Algorithm, Job, Settings
from minegrid_benchmarks.runs import read_directory
from minegrid_benchmarks.storage.migrations import adapt_env

PRESET_DIRECTORY = Path(__file__).parents[1] / "presets"
# The REINFORCE entries are not adjacent, so that one worker compiles the kernels and the others
# load them from the cache.
DEFAULT_ALGORITHMS = ("reinforce", "a2c", "ppo", "dqn", "reinforce-textbook", "actor-critic")
SUITE_ALGORITHMS = (*DEFAULT_ALGORITHMS, "clipped", "q-learning")
MASKED_ALGORITHM = "maskable-ppo"  # included by default only for envs with action masks
PRACTICE_PREFIX = "practice-"  # name prefix of the suite's tuning tasks
LIBRARY_DEFAULTS_SUFFIX = "-default"
DEFAULT_STEPS = 100_000
FIRST_TUNING_SEED = 1_000_000  # evaluation seeds are less than this value
MAX_SEEDS = 10_000
TUNING_SOURCE = "tuning"  # in `Algorithm.chosen`, marks a setting that `tune` wrote
_MANUAL_ORIGIN = "set by hand"
_UNTUNED_ORIGIN = "library defaults (not tuned on this env)"


class _EnvTraits(NamedTuple):
    has_horizon: bool
    has_masks: bool
    is_solvable: bool


class Catalogue:
    """All named algorithms and envs.

    :param configs: the user's TOML files or their contents; later ones override earlier ones
    :param overrides: `key=value` settings, which override every file
    :param tuned: False gives the starting points of tuning in place of the tuned settings
    :param suite: gives each built-in algorithm one setting for all envs, and makes the default
        envs the suite's tasks or, with `tuned=False`, its practice tasks
    :param out: the results directory, whose stored MDPs are accepted as they were
    """

    def __init__(
        self,
        configs: Iterable[Path | Config] = (),
        overrides: Iterable[str] = (),
        *,
        tuned: bool = True,
        suite: bool = False,
        out: Path | None = None,
    ) -> None:
        preset_names = ["algorithms", "suite", "suite-tuned"] if suite else ["algorithms", "tuned"]
        presets = [_read_preset(stem) for stem in (preset_names if tuned else preset_names[:-1])]
        self._suite, self._out = suite, out
        self._default_envs = list(presets[0].env)
        if suite:
            tasks = presets[1].env
            self._default_envs = [e for e in tasks if e.startswith(PRACTICE_PREFIX) != tuned]
        self._user_configs = [c if isinstance(c, Config) else read_config(c) for c in configs]
        self._configs = [*presets, *self._user_configs]
        self._overrides = parse_assignments(list(overrides))
        self._aliases = {
            name: (config_table.id, config.path.parent)
            for config in self._configs
            for name, config_table in config.env.items()
            if config_table.id
        }
        self._env_traits: dict[str, _EnvTraits] = {}  # keyed by env label
        self.names = list(dict.fromkeys(name for c in self._configs for name in c.algo))

    def get_default_names(self) -> list[str]:
        """Return the default algorithms, and those that the user's files mention."""
        default_names = SUITE_ALGORITHMS if self._suite else DEFAULT_ALGORITHMS
        user_names = (name for config in self._user_configs for name in config.algo)
        return list(dict.fromkeys([*default_names, *user_names]))

    def get_envs(self, names: Sequence[str] = ()) -> list[EnvDefinition]:
        """Return the named envs; by default those in the user's files, or the built-in ones."""
        directories = (
            dict.fromkeys(names, Path())
            or {name: config.path.parent for config in self._user_configs for name in config.env}
            or dict.fromkeys(self._default_envs, Path())
        )
        envs: dict[str, EnvDefinition] = {}
        for env in (self.get_env(name, directory) for name, directory in directories.items()):
            first_env = envs.setdefault(env.label, env)
            if first_env.options != env.options or (env.path and first_env != env):
                raise ValueError(f"two different envs are named {env.label}: rename one")
        return list(envs.values())

    def get_env(self, name: str, directory: Path = Path()) -> EnvDefinition:
        """Resolve an [env] table's name, a Gymnasium id, a map file or an MDP file."""
        env = self._resolve_env(name, directory)
        for config_table in self._get_env_tables(env):
            env = replace(env, options=env.options | config_table.settings)
        try:
            env_traits = _inspect_env(env)
        except ValueError:
            runs = read_directory(self._out, early_policies=False) if self._out else {}
            env = adapt_env(env, [run.job for run in runs.values()])
            env_traits = _inspect_env(env)
        self._env_traits[env.label], env = env_traits, attach_registration(env)
        if env_traits.has_horizon:
            return env
        horizon = DEFAULT_TRUNCATION if env.plain_id == MDP_ID else DEFAULT_MAX_EPISODE_STEPS
        return replace(env, options=env.options | {"max_episode_steps": horizon})

    def get_algorithm(self, name: str, env: EnvDefinition) -> Algorithm:
        """Return the row `name` with its settings for `env`, which comes from `get_env`."""
        base_name = name.removesuffix(LIBRARY_DEFAULTS_SUFFIX)
        if name not in self.names and base_name in self.names:
            row = replace(self._resolve_class(base_name), name=name, origin="library defaults")
        else:
            row = replace(self._resolve_class(name), origin=_MANUAL_ORIGIN)
            for path, config_table in self._get_tables(name):
                source = None if path.parent == PRESET_DIRECTORY else path.name
                match_ranks = {
                    key: self._get_match_specificity(key, path.parent, env)
                    for key in config_table.env
                }
                matching_keys = sorted(
                    filter(match_ranks.get, match_ranks), key=match_ranks.__getitem__
                )
                layers = [config_table.settings, *(config_table.env[key] for key in matching_keys)]
                if path == PRESET_DIRECTORY / "tuned.toml" and not matching_keys:
                    layers.append(self._get_untuned_settings(config_table, env))
                for layer in layers:
                    row = _apply_layer(row, layer, source)
            if name in self._configs[0].algo and row.origin == _MANUAL_ORIGIN and not row.settings:
                row = replace(row, origin=_UNTUNED_ORIGIN)
        row = _apply_layer(row, self._overrides, "--set")
        if not self._suite and "reward_scale" in row.chosen and "max_reward" not in row.chosen:
            row.settings.pop("max_reward", None)  # reward_scale applies to the raw rewards
        override_clauses = [
            f"; then {key}={json.dumps(row.settings[key])} from {source}"
            for key, source in row.chosen.items()
            if source != TUNING_SOURCE
        ]
        return replace(row, origin=row.origin + "".join(override_clauses))

    def _get_untuned_settings(self, config_table: AlgorithmTable, env: EnvDefinition) -> Settings:
        """Return an algorithm's settings for an env that it was not tuned on."""
        if self._env_traits[env.label].is_solvable:
            for suite_table in _read_preset("suite-tuned").algo.values():
                if suite_table.cls == config_table.cls:
                    return suite_table.settings
        return {"tuned": _UNTUNED_ORIGIN}

    def get_user_definition(self, name: str) -> Settings:
        """Merge the user's tables for an algorithm into one TOML table, without its class."""
        settings: Settings = {}
        layers: dict[str, Settings] = {}  # keyed by env name
        for path, config_table in self._get_tables(name):
            if path.parent == PRESET_DIRECTORY:
                continue
            settings |= config_table.settings
            for env, layer in layers.items():
                layers[env] = {key: layer[key] for key in layer if key not in config_table.settings}
            for env, layer in config_table.env.items():
                previous_layer = layers.get(Path(env).name, {"from": path.name})
                layers[Path(env).name] = layer if "tuned" in layer else previous_layer | layer
        base_name = self._resolve_class(name).base
        return ({"base": base_name} if base_name else {}) | settings | {"env": layers}

    def get_search_space(self, name: str, *, user_only: bool = False) -> SearchSpace:
        return {
            key: dimension
            for path, config_table in self._get_tables(name)
            for key, dimension in config_table.search.items()
            if not (user_only and path.parent == PRESET_DIRECTORY)
        }

    def create_jobs(
        self,
        envs: Sequence[str] = (),
        algorithms: Sequence[str] = (),
        *,
        seeds: int = 10,
        first_seed: int = 0,
        steps: int | None = None,
        settings: str = "tuned",
        default_algorithms: Sequence[str] = (),
    ) -> list[Job]:
        """Return jobs ordered by seed, so that an interrupted comparison treats all rows equally.

        :param default_algorithms: replaces `get_default_names()`
        """
        validate_int("seeds", seeds, 1, MAX_SEEDS)
        seed_name = "the first seed" if seeds > 1 else "the seed"
        validate_int(seed_name, first_seed, 0, FIRST_TUNING_SEED - seeds)
        validate_choice("settings", settings, ("tuned", "default", "both"))
        if steps is not None:
            steps = validate_int("steps", steps, 1, MAX_STEPS)
        definitions = self.get_envs(envs)
        self._check_table_names(definitions)
        jobs = []
        for env in definitions:
            env_traits = self._env_traits[env.label]
            names = [*(algorithms or default_algorithms or self.get_default_names())]
            names += [MASKED_ALGORITHM] if env_traits.has_masks and not algorithms else []
            algorithms_by_name = {name: self.get_algorithm(name, env) for name in names}
            if settings != "tuned":
                # Algorithms with the same `cls` have identical defaults, so only the first is run
                # with default settings.
                first_names = {
                    algorithm.cls: name for name, algorithm in reversed(algorithms_by_name.items())
                }.values()
                names = [
                    _get_default_row_name(name)
                    for name in algorithms_by_name
                    if name in first_names
                ]
                algorithms_by_name = algorithms_by_name if settings == "both" else {}
                algorithms_by_name |= {name: self.get_algorithm(name, env) for name in names}
            budgets = [
                steps,
                *(config_table.steps for config_table in reversed(self._get_env_tables(env))),
            ]
            budget = next(filter(None, budgets), DEFAULT_STEPS)
            jobs += [
                Job(env, algorithm, 0, budget, has_default_horizon=not env_traits.has_horizon)
                for algorithm in algorithms_by_name.values()
            ]
        return [replace(job, seed=first_seed + offset) for offset in range(seeds) for job in jobs]

    def _get_tables(
        self, name: str, visited_names: tuple[str, ...] = ()
    ) -> list[tuple[Path, AlgorithmTable]]:
        """Return each table for an algorithm with its file, starting with those of its base."""
        if name in visited_names:
            raise ValueError(f"these algorithms have a circular base: {', '.join(visited_names)}")
        if name not in self.names:
            hint = format_suggestion(name, [*self.names, *map(_get_default_row_name, self.names)])
            raise ValueError(f"no algorithm is named {name!r}{hint} ({', '.join(self.names)})")
        config_tables = [(c.path, c.algo[name]) for c in self._configs if name in c.algo]
        base_name = next(
            (config_table.base for _, config_table in reversed(config_tables) if config_table.base),
            None,
        )
        return (
            [*self._get_tables(base_name, (*visited_names, name)), *config_tables]
            if base_name
            else config_tables
        )

    def _resolve_class(self, name: str) -> Algorithm:
        config_tables = self._get_tables(name)
        base_names = [
            t.base
            for p, t in config_tables
            if t.base in self._configs[0].algo and p.parent != PRESET_DIRECTORY
        ]
        for path, config_table in reversed(config_tables):
            if config_table.cls:
                return replace(
                    _locate_class(name, config_table.cls, path), base=next(iter(base_names), "")
                )
        path, config_table = config_tables[-1]
        hint = format_suggestion(name, set(self.names) - {name})
        hint = hint or "".join(
            format_suggestion(key, ("class", "base")) for key in config_table.settings
        )
        raise ValueError(f"{path}: [algo.{name}] needs a class or a base{hint}")

    def _resolve_env(self, name: str, directory: Path) -> EnvDefinition:
        try:
            if name in self._aliases:
                return replace(resolve_env(*self._aliases[name]), label=name)
            return resolve_env(name, directory)
        except ValueError as error:
            hint = format_suggestion(name, self._aliases.keys() - {name})
            raise ValueError(f"{error}{hint}") from None

    def _get_env_tables(self, env: EnvDefinition) -> list[EnvTable]:
        """Return the [env] tables that match `env`. An alias matches by its name only."""
        return [
            config_table
            for config in self._configs
            for name, config_table in config.env.items()
            if (
                name == env.label
                if self._aliases.keys() & {name, env.label}
                else env.matches_name(name, config.path.parent)
            )
        ]

    def _get_match_specificity(self, key: str, directory: Path, env: EnvDefinition) -> int:
        """Return how specifically `env.KEY` names `env`; 0 if it does not."""
        env_id = key.rpartition(":")[2]
        matches = [
            # Map files use the rewards of MineGrid6x6-v0.
            env_id == "MineGrid6x6-v0" and env.plain_id == MAP_ID,
            env_id == env.plain_id,
            env_id != env.plain_id
            and key not in self._aliases
            and env.matches_name(key, directory),
            key == env.label,
        ]
        return max(rank * is_match for rank, is_match in enumerate(matches, 1))

    def _check_table_names(self, envs: list[EnvDefinition]) -> None:
        """Reject a table that matches no env or class, since its settings would be ignored."""
        for config in self._user_configs:
            directory, keys = config.path.parent, [(f"[env.{key}]", key) for key in config.env]
            for name, config_table in config.algo.items():
                self._resolve_class(name)
                keys += [
                    (f"[algo.{name}]: env.{key}", key)
                    for key, layer in config_table.env.items()
                    # A tuned layer may reference its map file in another directory.
                    if not layer.keys() & ORIGIN_KEYS
                ]
            for location, key in keys:
                if key in self._aliases or any(
                    self._get_match_specificity(key, directory, e) for e in envs
                ):
                    continue
                try:
                    self._resolve_env(key, directory)
                except ValueError as error:
                    raise ValueError(
                        f"{config.path}: {location} matches no env. Put a name that has a dot in "
                        f'quotes: "map.txt". {error}'
                    ) from None


def _read_preset(stem: str) -> Config:
    return read_config(PRESET_DIRECTORY / f"{stem}.toml")


def _apply_layer(row: Algorithm, layer: Settings, source: str | None) -> Algorithm:
    """Override the row's settings with `layer`, from the user's `source` or else built in."""
    if "tuned" in layer or "preset" in layer:
        # A tuned or preset layer overrides every setting except those in `manual_sources`.
        manual_sources = {key: file for key, file in row.chosen.items() if file != TUNING_SOURCE}
        origin = str(layer["tuned"]) if "tuned" in layer else f"the {layer['preset']} preset"
        row = replace(
            row,
            settings={k: row.settings[k] for k in manual_sources},
            chosen=manual_sources,
            origin=origin,
        )
    settings = {key: value for key, value in layer.items() if key not in ORIGIN_KEYS}
    setting_sources = (
        dict.fromkeys(settings, TUNING_SOURCE if "tuned" in layer else source) if source else {}
    )
    return replace(row, settings=row.settings | settings, chosen=row.chosen | setting_sources)


def _inspect_env(definition: EnvDefinition) -> _EnvTraits:
    with definition.make() as env:
        has_horizon = get_max_episode_steps(env) is not None
        has_masks = env.has_wrapper_attr("action_masks")
        try:
            read_env(env)
        except UnsolvableError:
            return _EnvTraits(has_horizon, has_masks, is_solvable=False)
    return _EnvTraits(has_horizon, has_masks, is_solvable=True)


def _get_default_row_name(name: str) -> str:
    return name.removesuffix(LIBRARY_DEFAULTS_SUFFIX) + LIBRARY_DEFAULTS_SUFFIX


def _locate_class(name: str, reference: str, config_path: Path) -> Algorithm:
    """Return a row with no settings, and with the class's source if it is beside the TOML file."""
    module, _, class_name = reference.rpartition(":")
    location = f"{config_path}: [algo.{name}]"
    if not module or not class_name.isidentifier():
        raise ValueError(
            f"{location}: class must be 'file.py:Class' or 'module:Class', not {reference!r}"
        )
    file = config_path.parent / (module.removesuffix(".py") + ".py")
    if not module.endswith(".py") and not file.is_file():
        return Algorithm(name, reference, imports=digest_user_modules([module]))
    if not file.is_file():
        hint = format_suggestion(
            file.name, (sibling_file.name for sibling_file in file.parent.glob("*.py"))
        )
        raise ValueError(f"{location}: there is no file {file}{hint}")
    try:
        with tokenize.open(file) as source_file:
            source = source_file.read()
    except (SyntaxError, UnicodeError) as error:
        raise ValueError(f"{file} cannot be read as Python: {error}") from None
    directory = str(file.resolve().parent)
    imports = digest_user_modules(list_imports(source), directory)
    return Algorithm(name, f"{file.name}:{class_name}", {}, source, imports, directory=directory)
