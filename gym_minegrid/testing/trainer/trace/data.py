"""The recorded env steps and gradients, as arrays indexed by step."""

import base64
import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gym_minegrid.testing.trainer.injected.envs import ACTION_NVEC

type Array = NDArray[Any]
type Record = dict[str, Any]


class UnexplainedError(Exception):
    """The trace matches no known computation. The message says which part."""


@dataclass
class GradientRows:
    """One row for each step in each backward call. Every field is an array over rows."""

    call_index: Array  # index of the backward call, one per minibatch
    step_index: Array  # -1 for an episode's final observation
    gradient: Array
    output: Array
    version: Array  # the number of perturbations of the policy before the forward pass
    action: Array  # set only for `log_prob` records
    z_score: Array

    def __getitem__(self, selection: Array | slice) -> GradientRows:
        return GradientRows(*(column[selection] for column in vars(self).values()))

    def __len__(self) -> int:
        return len(self.call_index)


class Trace:
    """Arrays are [step], ordered by env and then by time.

    The keys identify the observation before a step (`key`), the one that it returned
    (`final_key`), and the one that the env's next step starts from (`next_key`).
    """

    def __init__(self, events: Array, path: Path) -> None:
        self.recording: Record = json.loads(path.read_text(), object_hook=_decode_array)
        self.backward_calls: list[Record] = self.recording["backward_calls"]
        self.outputs = _merge_split_heads(self.recording["outputs"])
        # Drop `log_prob` records of `rsample` actions that are used only to estimate the entropy.
        log_probs = [record for record in self.get_outputs("log_prob") if record["gradients"]]
        if not all(record["is_reparameterised"] for record in log_probs):
            self.outputs = [
                r for r in self.outputs if not r.get("is_reparameterised") or not r["gradients"]
            ]
        events = events[events["env"].argsort(kind="stable")]
        call_times = np.array([call["time"] for call in self.backward_calls])
        step_event_indices = np.flatnonzero(~events["is_reset"] & (events["time"] < call_times[-1]))
        if not len(step_event_indices):
            raise UnexplainedError("no env step preceded its gradients")
        step_events, previous_events = events[step_event_indices], events[step_event_indices - 1]
        next_events = events[np.minimum(step_event_indices + 1, len(events) - 1)]
        self.time, self.reward, self.action = (
            step_events["time"],
            step_events["reward"],
            step_events["action"],
        )
        self.terminated, self.truncated = step_events["terminated"], step_events["truncated"]
        self.done, self.mask = self.terminated | self.truncated, previous_events["mask"]
        self.key, self.final_key = previous_events["key"], step_events["key"]
        is_env_end = np.r_[step_events["env"][1:] != step_events["env"][:-1], True]
        last_key = np.where(self.done & next_events["is_reset"], next_events["key"], self.final_key)
        following_key = np.where(is_env_end, last_key, np.roll(self.key, -1))
        self.next_key = np.where(self.done, following_key, self.final_key)
        self.is_first = previous_events["is_reset"]
        self.episode = self.is_first.cumsum() - 1
        self.timestep = np.arange(len(step_events)) - np.flatnonzero(self.is_first)[self.episode]
        # Group the steps between consecutive backward calls into one rollout.
        first_calls, self.rollout = np.unique(
            call_times.searchsorted(self.time), return_inverse=True
        )
        self.call_rollout = (
            first_calls.searchsorted(np.arange(len(self.backward_calls)), "right") - 1
        )
        self._rollout_start_times = call_times[first_calls[1:] - 1]
        self.is_last = is_env_end | (~self.done & np.roll(self.is_first, -1))  # no step follows it
        self.is_rollout_end = self.is_last | (np.roll(self.rollout, -1) != self.rollout)
        self._steps_by_key = dict.fromkeys(self.final_key[self.done].tolist(), -1)
        self._steps_by_key |= {key: step for step, key in enumerate(self.key.tolist())}

    def __len__(self) -> int:
        return len(self.time)

    def get_outputs(self, kind: str) -> list[Record]:
        return [record for record in self.outputs if record["kind"] == kind]

    def get_gradients(self, kind: str) -> list[Record]:
        return [
            gradient_record
            for record in self.get_outputs(kind)
            for gradient_record in record["gradients"]
        ]

    def get_values(self) -> Array:
        """[3, step]: V at `key`, `final_key` and `next_key`; NaN if it was never computed."""
        rollout_values: dict[tuple[int, int], float] = {}
        earliest_values: dict[int, float] = {}
        for record in reversed(self.get_outputs("value")):
            rollout = int(self._rollout_start_times.searchsorted(record["time"]))
            values = dict(
                zip(record["keys"].tolist(), record["values"][:, 0].tolist(), strict=True)
            )
            rollout_values |= {(rollout, key): value for key, value in values.items()}
            earliest_values |= values
        return np.array(
            [
                [
                    rollout_values.get((rollout, key), earliest_values.get(key, np.nan))
                    for rollout, key in zip(self.rollout.tolist(), keys.tolist(), strict=True)
                ]
                for keys in (self.key, self.final_key, self.next_key)
            ]
        )

    def get_rollout_outputs(self, kind: str, output_size: int) -> tuple[Array, Array]:
        """The output that produced each step's action (NaN if none), and its policy version.

        That is the last head output before the step, or the first `log_prob` of its action.
        """
        outputs, versions = np.full((len(self), output_size), np.nan), np.full(len(self), -1)
        records = self.get_outputs(kind)
        for record in records if kind == "policy" else reversed(records):
            steps = self.find_steps(record["keys"])
            row_indices = np.flatnonzero(steps >= 0)
            if kind == "policy":
                row_indices = row_indices[record["time"] < self.time[steps[row_indices]]]
            if record["values"].shape[1] == output_size:
                outputs[steps[row_indices]] = record["values"][row_indices]
                versions[steps[row_indices]] = record["version"]
        return outputs, versions

    def get_gradient_rows(self, kind: str) -> GradientRows | None:
        """Gradients at one kind of output, summed over the forward passes of each backward call."""
        rows_by_key: dict[tuple[int, int, int], list[Any]] = {}
        gradient_records = [
            (r, gradient_record)
            for r in self.get_outputs(kind)
            for gradient_record in r["gradients"]
        ]
        for record, gradient_record in gradient_records:
            if gradient_record["values"].shape[1] != gradient_records[0][1]["values"].shape[1]:
                raise UnexplainedError(f"its {kind} outputs have different shapes")
            if gradient_record.get("is_cleared") and not gradient_record["optimizers"]:
                continue  # `zero_grad` cleared this gradient before any optimizer step
            occurrence_counts: Counter[int] = Counter()  # a minibatch may sample with replacement
            steps = self.find_steps(record["keys"])
            for row in np.flatnonzero(
                (steps >= -1) & np.isfinite(gradient_record["values"]).all(1)
            ):
                key = int(record["keys"][row])
                occurrence_counts[key] += 1
                extra_fields = [
                    record[name][row] if name in record else 0 for name in ("action", "z_score")
                ]
                record_fields = [
                    gradient_record["call"],
                    steps[row],
                    0,
                    record["values"][row],
                    record["version"],
                ]
                merged_row = rows_by_key.setdefault(
                    (gradient_record["call"], key, occurrence_counts[key]),
                    record_fields + extra_fields,
                )
                merged_row[2] = merged_row[2] + gradient_record["values"][row].astype(float)
        if not rows_by_key:
            return None
        sorted_rows = sorted(rows_by_key.values(), key=lambda row: row[0])
        return GradientRows(*map(np.array, zip(*sorted_rows, strict=True)))

    def compare_policy_outputs(self) -> Array:
        """How far each differentiated policy output is from the rollout's, at equal versions."""
        rollout_outputs: dict[tuple[int, int, int], list[Array]] = defaultdict(list)
        differences = []
        for record in self.get_outputs("policy"):
            for step, values in zip(self.find_steps(record["keys"]), record["values"], strict=True):
                outputs = rollout_outputs[step, record["version"], len(values)]
                if step >= 0 and record["time"] < self.time[step]:
                    outputs.append(values)  # a Box policy may have a second head, for its std
                elif outputs and record["gradients"]:
                    differences.append(min(np.abs(values - array).max() for array in outputs))
        return np.array(differences)

    def get_computed_ratios(self, rows: GradientRows, ratio_source: str = "exponentials") -> Array:
        """[row]: the trainer's own ratio, from its autograd graph; NaN where it has none."""
        ratios: dict[tuple[int, int], float] = {}
        for record in self.get_outputs("policy"):
            for call_index in (gradient_record["call"] for gradient_record in record["gradients"]):
                row_count = len(record["keys"])
                candidate_ratios = [
                    array
                    for array in self.backward_calls[call_index][ratio_source]
                    if len(array) == row_count
                ]
                if candidate_ratios:
                    closest_ratios = min(
                        candidate_ratios, key=lambda array: np.abs(array - 1).mean()
                    )
                    steps = self.find_steps(record["keys"]).tolist()
                    ratios |= {
                        (call_index, step): r for step, r in zip(steps, closest_ratios, strict=True)
                    }
        row_keys = zip(rows.call_index.tolist(), rows.step_index.tolist(), strict=True)
        return np.array([ratios.get(row_key, np.nan) for row_key in row_keys], float)

    def find_steps(self, keys: Array) -> Array:
        """The step that starts from each observation; -1 if it is final, and -2 if unknown."""
        return np.array([self._steps_by_key.get(key, -2) for key in keys.tolist()], int)


def _decode_array(record_fields: Record) -> Any:
    if "base64" not in record_fields:
        return record_fields
    array = np.frombuffer(base64.b64decode(record_fields["base64"]), record_fields["dtype"])
    return array.reshape(record_fields["shape"])


def _merge_split_heads(outputs: list[Record]) -> list[Record]:
    """Join the outputs of a MultiDiscrete policy that has one head for each component."""
    merged_outputs: list[Record] = []
    for record in outputs:
        record_pair = [*merged_outputs[-1:], record]
        if [r["kind"] == "policy" and r["values"].shape[1] for r in record_pair] != list(
            ACTION_NVEC
        ):
            merged_outputs.append(record)
            continue
        gradients_by_call = defaultdict(list)
        for gradient_record in record_pair[0]["gradients"] + record_pair[1]["gradients"]:
            gradients_by_call[gradient_record["call"]].append(gradient_record)
        gradients = [
            gradient_records[0]
            | {
                "values": np.hstack(
                    [gradient_record["values"] for gradient_record in gradient_records]
                )
            }
            for gradient_records in gradients_by_call.values()
        ]
        values = np.hstack([r["values"] for r in record_pair])
        merged_outputs[-1] = record | {"values": values, "gradients": gradients}
    return merged_outputs
