"""One `learn` call's fast paths: suspending callbacks, caching the setup, the compiled loop."""

from typing import Any, Self

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from gym_minegrid.env_model import EnvModel
from minegrid_agents.backends.compiled.adapter import CompiledPolicyAdapter
from minegrid_agents.backends.compiled.driver import CompiledLoopDriver
from minegrid_agents.backends.compiled.loop import BATCH_START, STEPS, UPDATES, LoopPlan
from minegrid_agents.base import EpisodicAlgorithm, has_default_logging
from minegrid_agents.interrupts import defer_interrupt
from minegrid_agents.scheduler import CallbackScheduler
from minegrid_agents.settings import UNBOUNDED_COUNT

# Keys of the per-step values in an SB3 callback's `self.locals`.
_STEP_LOCALS = ("actions", "clipped_actions", "new_obs", "rewards", "dones", "infos")


class _StopTraining(Exception):
    """A callback's `on_step` returned False."""


class TrainingSession:
    """The context of `learn`'s loop, which it exits early if a callback stops training.

    While the callback is suspended no user code runs except the env's and the schedules, so the
    model's validated setup is cached, and the compiled loop may simulate the envs.
    """

    def __init__(self, model: EpisodicAlgorithm, callback: BaseCallback, log_interval: int) -> None:
        self._model, self._callback, self._log_interval = model, callback, log_interval
        self._scheduler = CallbackScheduler(callback, model.n_envs)
        self._env_models: list[EnvModel] = []
        self._n_rollouts = 0

    def __enter__(self) -> Self:
        self._model._step_hook = self._call_on_step
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> bool:
        self._model._step_hook = None
        self._prepare_for_callback(self._model.num_timesteps)
        return error_type is _StopTraining

    def start_rollout(self) -> None:
        """Call `on_rollout_start` if it is due, and then suspend the callback if possible."""
        model, scheduler = self._model, self._scheduler
        self._update_progress(model.num_timesteps)
        if model.num_timesteps >= scheduler.next_rollout_call:
            self._prepare_for_callback(model.num_timesteps)
            self._callback.on_rollout_start()
            model._get_rollout_queue()  # resets the envs if the callback replaced or used them
            if model._has_default_methods():
                model._step_callback_name = scheduler.suspend(model.num_timesteps)
            if scheduler.suspended:
                model._cached_setup = model._create_setup()
                if isinstance(model._cached_setup.backend, CompiledPolicyAdapter):
                    self._env_models = model._read_env_models()[0]
            self._update_progress(model.num_timesteps)
        self._n_rollouts = model._n_rollouts

    def end_rollout(self, n_steps: int) -> None:
        """Call `on_rollout_end` for a batch of `n_steps` steps, unless it is suspended."""
        if self._model._n_rollouts == self._n_rollouts:  # the batch was not collected from the env
            self._model.num_timesteps += n_steps
        if not self._scheduler.suspended:
            self._callback.on_rollout_end()

    def log_if_due(self) -> None:
        """Dump the logs every `log_interval` updates, and after the last one."""
        model = self._model
        is_last = model.num_timesteps >= model._total_timesteps
        if self._log_interval and (is_last or model._n_updates % self._log_interval == 0):
            model.dump_logs()

    def run_compiled_loop(self) -> bool:
        """Train until a callback is due. Returns False if `collect` must complete a batch."""
        model, setup = self._model, self._model._cached_setup
        if setup is None or not self._env_models:
            return False
        queue = model._get_rollout_queue()
        driver = CompiledLoopDriver(self._env_models, setup, model._stream, queue, model._last_obs)
        if not driver.can_continue:
            return False
        next_call = max(self._scheduler.next_rollout_call, model.num_timesteps + 1)
        stop_step = min(int(model._total_timesteps), next_call)
        with defer_interrupt() as pending_signals:
            try:
                while driver.can_continue and model.num_timesteps < stop_step:
                    self._run_chunk(driver, stop_step)
                    if pending_signals:
                        break
            finally:
                model._last_obs = driver.close()
        return driver.can_continue

    def _run_chunk(self, driver: CompiledLoopDriver, stop_step: int) -> None:
        model, n_updates = self._model, self._model._n_updates
        self._update_progress(model.num_timesteps)
        learning_rate, ent_coef = model.scheduled()
        # Schedules and log outputs require the compiled loop to return to Python between updates.
        has_schedule = callable(model.learning_rate) or callable(model.ent_coef)
        has_log_reader = (
            type(model.logger) is not Logger
            or model.logger.output_formats
            or not has_default_logging(model)
        )
        pause_period = 1 if has_schedule else self._log_interval if has_log_reader else 0
        plan = LoopPlan(
            driver.options,
            learning_rate,
            ent_coef=float(model.ent_coef) if driver.options.anneals else ent_coef,  # type: ignore[arg-type]
            total_steps=int(model._total_timesteps),
            pause_updates=(
                (n_updates // pause_period + 1) * pause_period if pause_period else UNBOUNDED_COUNT
            ),
            last_step=self._scheduler.last_skipped_step,
        )
        episode_log = driver.run(plan, model.num_timesteps, n_updates, stop_step)
        model.num_timesteps = driver.counters.item(STEPS)
        model._record_episode_log(episode_log, self._env_models[0].reports_success)
        if n_new_updates := driver.counters.item(UPDATES) - n_updates:
            model._record_updates(driver.metrics, n_new_updates)
        if not driver.can_continue:  # `train` evaluates the schedules at the batch's first timestep
            self._update_progress(driver.counters.item(BATCH_START))
            return
        if not has_default_logging(model):  # an overridden `dump_logs` may read the policy
            model._sync_policy_weights()
        self.log_if_due()

    def _call_on_step(self, *step_values: Any) -> None:
        model = self._model
        if model.num_timesteps <= self._scheduler.last_skipped_step:
            return
        if self._scheduler.suspended:
            self._prepare_for_callback(model.num_timesteps - model.n_envs)
        step_locals = dict(zip(_STEP_LOCALS, step_values, strict=True), env=model.env)
        self._callback.update_locals(step_locals)
        if not self._callback.on_step():
            raise _StopTraining

    def _prepare_for_callback(self, num_timesteps: int) -> None:
        """Sync the torch weights and invalidate cached settings, which a callback may modify."""
        self._model._cached_setup, self._env_models = None, []
        self._scheduler.resume(num_timesteps)
        self._model._sync_policy_weights()

    def _update_progress(self, num_timesteps: int) -> None:
        self._model._update_current_progress_remaining(num_timesteps, self._model._total_timesteps)
