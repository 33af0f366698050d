"""Skipping the calls at which a callback is known to do nothing."""

from typing import Any

from stable_baselines3.common import callbacks as sb3

from minegrid_agents.callbacks import PeriodicCallback
from minegrid_agents.overrides import make_unmodified_check
from minegrid_agents.settings import UNBOUNDED_COUNT

_HOOKS = (
    *("on_step", "_on_step", "on_rollout_start", "_on_rollout_start"),
    *("on_rollout_end", "_on_rollout_end", "update_locals", "update_child_locals"),
)
_CALLBACK_CHECKS = {
    cls: make_unmodified_check(cls, *_HOOKS)
    for cls in (
        *(sb3.CallbackList, sb3.ConvertCallback, sb3.CheckpointCallback),
        *(sb3.EvalCallback, sb3.EveryNTimesteps, PeriodicCallback),
    )
}


class CallbackScheduler:
    """Suspends a callback until its next due call. Both thresholds are 0 unless it is suspended."""

    def __init__(self, callback: sb3.BaseCallback, n_envs: int) -> None:
        self._callback, self._n_envs = callback, n_envs
        self.last_skipped_step = 0  # `on_step` must be called at every timestep after this one
        self.next_rollout_call = 0  # first timestep at which `on_rollout_start` must be called
        self.suspended: list[sb3.BaseCallback] = []
        self._suspended_at = 0

    def suspend(self, num_timesteps: int) -> str:
        """Suspend the callback and return "", or return the name of one that needs every step."""
        callbacks: list[Any] = [self._callback]
        last_step = next_rollout = UNBOUNDED_COUNT
        for callback in callbacks:
            match next(
                (cls for cls, is_unmodified in _CALLBACK_CHECKS.items() if is_unmodified(callback)),
                None,
            ):
                case sb3.CallbackList:
                    callbacks += callback.callbacks
                case sb3.ConvertCallback if callback.callback is None:
                    pass
                case sb3.CheckpointCallback | sb3.EvalCallback as cls:
                    period = callback.eval_freq if cls is sb3.EvalCallback else callback.save_freq
                    n_calls = _count_idle_calls(callback.n_calls, period)
                    last_step = min(last_step, num_timesteps + n_calls * self._n_envs)
                case sb3.EveryNTimesteps:
                    trigger_step = int(callback.last_time_trigger + callback.n_steps)
                    last_step = min(last_step, trigger_step - 1)
                case cls if cls is PeriodicCallback and callback.parent is None:
                    next_rollout = min(next_rollout, callback.due)
                case _:
                    is_function = type(callback) is sb3.ConvertCallback
                    target_callback = callback.callback if is_function else callback
                    return getattr(target_callback, "__name__", type(callback).__name__)
        self.suspended, self._suspended_at = callbacks, num_timesteps
        self.last_skipped_step, self.next_rollout_call = last_step, next_rollout
        return ""

    def resume(self, num_timesteps: int) -> None:
        """Add the calls skipped up to `num_timesteps` to each callback's counters."""
        for callback in self.suspended:
            callback.n_calls += (num_timesteps - self._suspended_at) // self._n_envs
            callback.num_timesteps = num_timesteps
        self.suspended, self.last_skipped_step, self.next_rollout_call = [], 0, 0


def _count_idle_calls(n_calls: int, period: float) -> int:
    """Return the number of calls before the one that makes `n_calls` a multiple of `period`."""
    if period < 1 or period % 1:
        return 0 if period else UNBOUNDED_COUNT
    return int(period - 1 - n_calls % period)
