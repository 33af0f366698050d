"""Evaluates a user's policy loss, and its gradient, in each input format."""

import math
import sys
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from gym_minegrid.mdp.model import Floats
from gym_minegrid.testing.functions.adapter import FunctionAdapter, to_floats, to_library
from gym_minegrid.testing.functions.objective import COLUMN_COUNT, LastAxis, LossBatch, make_batches

# Below a clip range of 0.01, the ratios are so close to 1 that an unclipped loss would pass.
CLIP_RANGE_LIMITS = 0.01, 0.9
DEFAULT_CLIP_RANGE = 0.2, 0.2
SHAPE_LABELS = {"sample": "[sample]", "dimension": "[sample, dimension]", "token": "[batch, token]"}


class LossRunner(NamedTuple):
    """Calls the loss function with one input format."""

    adapter: FunctionAdapter
    library: str
    last_axis: LastAxis
    advantage_columns: int  # 0 for a one-dimensional array
    mask_dtype: type

    def __str__(self) -> str:
        description = f"{self.library} {SHAPE_LABELS[self.last_axis]}"
        if self.last_axis != "token":
            return description
        advantage_unit = "token" if self.advantage_columns > 1 else "sequence"
        return f"{description}, an advantage per {advantage_unit}"

    def make_batches(self, clip_range: tuple[float, float]) -> list[LossBatch]:
        has_mask = self.adapter.has_input("mask")
        return make_batches(clip_range, self.last_axis, has_mask, self.advantage_columns or 1)

    def _convert_array(self, array: Any, is_flat: bool) -> Any:
        return to_library(array[:, 0] if is_flat else array, self.library)

    def _call_function(self, batch: LossBatch, log_probs: Any, entropy: float = 0) -> Any:
        old_log_probs = self._convert_array(batch.old_log_probs, self.last_axis == "sample")
        clip_low, clip_high = batch.clip_range
        takes_pair = clip_low != clip_high and not self.adapter.has_input("clip_high")
        inputs = {
            "log_probs": log_probs + 0,
            "old_log_probs": old_log_probs,
            "ratio": math.e ** (log_probs - old_log_probs),
            "advantages": self._convert_array(batch.advantages, not self.advantage_columns),
            "mask": self._convert_array(
                batch.mask.astype(self.mask_dtype), self.last_axis != "token"
            ),
            "clip_range": (clip_low, clip_high) if takes_pair else clip_low,
            "clip_low": clip_low,
            "clip_high": clip_high,
            # Shape (1,) is valid both as per-sample entropies and as the mean entropy.
            "entropy": to_library(np.array([entropy], float), self.library),
            "ent_coef": 0.1,
            "ref_log_probs": self._convert_array(batch.log_probs, self.last_axis == "sample"),
            "kl_coef": 0.0,
        }
        return_value = self.adapter(inputs.__getitem__)
        return return_value[0] if isinstance(return_value, tuple) else return_value

    def _get_log_probs(self, batch: LossBatch) -> Any:
        log_probs = self._convert_array(batch.log_probs, self.last_axis == "sample")
        return log_probs.requires_grad_() if self.library == "torch" else log_probs

    def compute_loss(self, batch: LossBatch, entropy: float = 0) -> Floats:
        return to_floats(self._call_function(batch, self._get_log_probs(batch), entropy)).squeeze()

    def compute_gradient(self, batch: LossBatch) -> Floats | None:
        """Differentiate the summed loss by `log_probs`. NumPy has no gradient."""
        if self.library == "numpy":
            return None
        log_probs = self._get_log_probs(batch)
        if self.library == "jax":
            gradient = sys.modules["jax"].grad(lambda x: self._call_function(batch, x).sum())(
                log_probs
            )
        else:
            if (loss := self._call_function(batch, log_probs)).requires_grad:
                loss.sum().backward()
            gradient = 0 * log_probs if log_probs.grad is None else log_probs.grad
        return to_floats(gradient).reshape(batch.log_probs.shape)

    def measure_entropy_effect(self) -> float:
        """Return the increase of the loss when the entropy changes from 0 to 1."""
        batch = self.make_batches(DEFAULT_CLIP_RANGE)[0]
        return float((self.compute_loss(batch, entropy=1) - self.compute_loss(batch)).mean())

    def measure_clip_range(self, batch: LossBatch) -> tuple[float, float] | None:
        """Return the (low, high) range that the function applies, or None if it does not clip.

        The loss is linear in the ratio up to the bound that the advantage's sign selects, and
        constant beyond it, so the bound equals the total change in loss divided by the derivative.
        """
        advantage_signs = np.sign(batch.advantages)
        is_first_column = np.arange(batch.log_probs.shape[1]) == 0

        def compute_loss_at_ratio(ratio: float, sign: int) -> float:
            log_probs = (
                batch.old_log_probs + np.log(ratio) * (advantage_signs == sign) * is_first_column
            )
            return self.compute_loss(
                batch._replace(log_probs=log_probs, advantages=advantage_signs)
            ).sum()

        clip_bounds, loss_at_one = [], compute_loss_at_ratio(1, 1)
        for sign, extreme_ratio in (-1, 0.02), (1, 2.5):
            derivative = (loss_at_one - compute_loss_at_ratio(1 - 0.25 * sign, sign)) / 0.25
            clip_bounds.append(
                round(
                    float((compute_loss_at_ratio(extreme_ratio, sign) - loss_at_one) / derivative),
                    4,
                )
            )
        valid_bounds = [
            bound for bound in clip_bounds if CLIP_RANGE_LIMITS[0] <= bound <= CLIP_RANGE_LIMITS[1]
        ]
        return (valid_bounds[0], valid_bounds[-1]) if valid_bounds else None


def iter_runners(
    adapter: FunctionAdapter, library: str, axes: list[LastAxis]
) -> Iterator[LossRunner]:
    mask_dtypes = [float, bool] if adapter.has_input("mask") else [float]
    advantage_columns = {"sample": [0], "dimension": [0, 1], "token": [COLUMN_COUNT, 0, 1]}
    for axis in axes:
        for runner_fields in product(advantage_columns[axis], mask_dtypes):
            yield LossRunner(adapter, library, axis, *runner_fields)
