"""REINFORCE as a Stable-Baselines3 algorithm. The update is in `algorithm/update.py`."""

from copy import deepcopy
from functools import partial
from typing import Any, ClassVar, Self

import torch as th
from gymnasium.spaces import Discrete
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule

from gym_minegrid.validation import validate_choice, validate_int
from minegrid_agents import settings
from minegrid_agents.algorithm.episodes import Episodes, FloatArray
from minegrid_agents.algorithm.exploration import compute_annealed_value
from minegrid_agents.algorithm.rollout import collect
from minegrid_agents.backends.selection import get_backend_fallback_reason
from minegrid_agents.base import EpisodicAlgorithm, get_vec_env_gamma, has_default_logging
from minegrid_agents.overrides import make_unmodified_check
from minegrid_agents.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, TabularPolicy
from minegrid_agents.serialization import FORMAT_VERSION
from minegrid_agents.session import TrainingSession
from minegrid_agents.vec_env import get_step_function


class REINFORCE(EpisodicAlgorithm):
    """Monte Carlo policy gradient. It collects complete episodes, then takes one step along::

        (1/N) Σ_episodes Σ_t (G_t - b(s_t)) ∇log π(a_t|s_t).

    By default nothing is bootstrapped: a truncated episode's return is the sum of its rewards.
    `gae_lambda` makes it an actor-critic, and `epochs` with `clip_range` makes it PPO.

    Paper: Williams (1992), "Simple statistical gradient-following algorithms for connectionist
    reinforcement learning", https://doi.org/10.1007/BF00992696

    :param policy: "MlpPolicy", "TabularPolicy", "CnnPolicy" or "MultiInputPolicy"
    :param env: an env, a VecEnv or a Gymnasium id
    :param learning_rate: a number or a schedule; by default 0.005, or 0.000375 N within 0.001 to
        0.006 if it does not decay (CnnPolicy 0.0003, TabularPolicy 1)
    :param learning_rate_decay: d; after k updates, a number `learning_rate` is divided by
        √(1 + d k)
    :param gamma: the discount; by default the env's `metadata["gamma"]`, or else 0.99
    :param episodes_per_update: N, raised to the number of envs if that is larger
    :param baseline: b is 0 ("none"), a learned V(s_t) ("critic"), that plus a learned function of
        the timestep ("time-critic"), or the mean G_0 of the other episodes ("leave-one-out")
    :param critic_rate: the step size of V for Discrete observations: by default 0.3 for each visit
        with "critic", and 0.1 for each batch with "time-critic". Otherwise the critic is a network
        and uses `learning_rate`
    :param returns: G_t = Σ_{k≥t} γ^(k-t) r_k ("reward-to-go"), or G_0 at every step ("episode")
    :param discount_gradient: multiply step t by γ^t, which makes the mean update ∇J exactly
    :param scale_advantages: divide G_t - b by its running root mean square, so that the other
        settings do not depend on the size of the rewards
    :param equal_states: divide a step's weight by the batch's visits to its Discrete observation
    :param gae_lambda: λ in G_t = r_t + γ [λ G_{t+1} + (1 - λ) V(s_{t+1})]; 1 is Monte Carlo, and
        below 1 the return bootstraps from the critic, at a truncation too
    :param epochs: steps taken on each batch, with step t weighted by ρ_t = π(a_t|s_t) / μ(a_t|s_t),
        where μ is the behaviour policy
    :param clip_range: ε; PPO's clipping of ρ_t to 1 ± ε; None disables it
    :param natural_gradient: follow the natural gradient; for TabularPolicy
    :param ent_coef: β, the exploration coefficient; a number or a schedule;
        by default 0.8 for the log barrier on Discrete actions, and otherwise 0.1
    :param ent_schedule: a number β is divided by √(1 + n), where n counts visits to the batch's
        Discrete observations or else updates ("visits"), falls to 0 by 80% of the budget
        ("anneal"), or stays ("constant")
    :param novelty_coef: c; for Discrete observations, entering one that was visited n times adds
        c · max(abs(r)) / (1 + n) to the reward that is trained on
    :param bonus: -Σ_a π log π ("entropy"), or the mean of log π over actions ("log-barrier"),
        whose gradient does not vanish as an action's probability nears 0
    :param max_grad_norm: the gradient's norm is clipped to this; None disables clipping
    :param embedding_scale: the range of the first layer's initial weights for Discrete
        observations; 0 for torch's own
    :param max_episode_length: a longer episode is an error; by default 100,000 steps or the env's
        time limit if larger, but no more than keeps a batch's observations within 4 GiB
    :param backend: "torch", "compiled", or "auto" for the compiled one wherever it is equivalent;
        `backend_reason` says what runs
    :param stats_window_size: how many of the latest episodes the logs average over
    :param tensorboard_log: a directory for TensorBoard's logs; None for no such logs
    :param policy_kwargs: more arguments for the policy, such as `net_arch`
    :param verbose: 1 prints the logs, and 0 does not
    :param seed: for the initial weights, the actions and the env
    :param device: "cpu", "cuda", or "auto" to take a GPU only for a policy with convolutions
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        policy_class.__name__: policy_class
        for policy_class in (MlpPolicy, TabularPolicy, CnnPolicy, MultiInputPolicy)
    }

    @settings.reject_sb3_arguments
    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | None = None,
        *,
        learning_rate_decay: float = 0.0025,
        gamma: float | None = None,
        episodes_per_update: int = 2,
        baseline: str = "time-critic",
        critic_rate: float | None = None,
        returns: str = "reward-to-go",
        discount_gradient: bool = False,
        scale_advantages: bool = True,
        equal_states: bool = False,
        gae_lambda: float = 1.0,
        epochs: int = 1,
        clip_range: float | None = 0.2,
        natural_gradient: bool = False,
        ent_coef: float | Schedule | None = None,
        ent_schedule: str = "visits",
        novelty_coef: float = 1.25,
        bonus: str = "log-barrier",
        max_grad_norm: float | None = None,
        embedding_scale: float = 0.75,
        max_episode_length: int | None = None,
        backend: str = "auto",
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        policy_class: Any = policy
        if not (isinstance(policy, type) and issubclass(policy, MlpPolicy)):
            policy_class = self.policy_aliases[
                validate_choice("policy", policy, self.policy_aliases)
            ]
        super().__init__(
            policy,
            env,
            0.0,
            policy_kwargs=dict(policy_kwargs or {}),
            stats_window_size=validate_int("stats_window_size", stats_window_size, 1, 10**9),
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device="cpu" if device == "auto" else device,
            support_multi_env=True,
            seed=seed,
            supported_action_spaces=settings.SUPPORTED_SPACES,
        )
        self.format_version = FORMAT_VERSION
        self.gamma = next(
            value for value in (gamma, get_vec_env_gamma(self.env), 0.99) if value is not None
        )
        self.episodes_per_update = validate_int(
            "episodes_per_update", episodes_per_update, 1, settings.MAX_EPISODES_PER_UPDATE
        )
        if learning_rate is None:
            n_envs = self.env.num_envs if self.env else 1
            learning_rate = policy_class.default_learning_rate(
                max(self.episodes_per_update, n_envs), decays=bool(learning_rate_decay)
            )
        self.learning_rate = learning_rate
        self.learning_rate_decay = learning_rate_decay
        self.baseline = baseline
        default_critic_rate = 0.1 if baseline == "time-critic" else 0.3
        self.critic_rate = default_critic_rate if critic_rate is None else critic_rate
        self.returns = returns
        self.discount_gradient = discount_gradient
        self.scale_advantages = scale_advantages
        self.equal_states = equal_states
        self.gae_lambda = gae_lambda
        self.epochs = epochs
        self.clip_range = clip_range
        self.natural_gradient = natural_gradient
        is_discrete = isinstance(vars(self).get("action_space"), Discrete)  # unset in `load`
        uses_barrier = is_discrete and bonus == "log-barrier"
        self.ent_coef = (0.8 if uses_barrier else 0.1) if ent_coef is None else ent_coef
        self.ent_schedule = ent_schedule
        self.novelty_coef = novelty_coef
        self.bonus = bonus
        self.embedding_scale = embedding_scale
        self.max_grad_norm = max_grad_norm
        self.max_episode_length = max_episode_length
        self.backend = backend
        self._is_device_auto = device == "auto"
        if _init_setup_model:
            self._get_validated_env()
            self._setup_model()

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 100,
        tb_log_name: str = "REINFORCE",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Call `collect` and `train` in turn for `total_timesteps` steps.

        :param total_timesteps: the budget, which is rounded up to complete batches
        :param callback: an SB3 callback, a list of them, or a function to call at each step
        :param log_interval: updates between logs; None for no logs
        :param tb_log_name: the run's name in TensorBoard
        :param reset_num_timesteps: count steps from 0; False continues the earlier training
        :param progress_bar: whether to show one
        :return: the model
        """
        if self._step_hook:
            raise ValueError("learn cannot be called inside learn; use collect and train there")
        log_interval = validate_int("log_interval", log_interval or 0, 0, settings.MAX_STEPS)
        total_timesteps, callback = self._start_learning(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        callback.on_training_start(locals(), globals())
        with TrainingSession(self, callback, log_interval) as session:
            while self.num_timesteps < total_timesteps:
                session.start_rollout()
                if session.run_compiled_loop():  # compiled equivalent of the code below
                    continue
                episodes = self.collect()
                session.end_rollout(len(episodes.rewards))
                self.train(episodes)
                session.log_if_due()
        self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
        callback.on_training_end()
        return self

    def collect(self) -> Episodes:
        """Collect one batch with the current policy, without training on it.

        Several envs continue from the previous call, so the batch may include steps that an earlier
        policy sampled. `log_probabilities` holds that policy's values.

        :return: the batch's episodes
        """
        setup = self._cached_setup or self._create_setup()
        if self.n_envs == 1 and not self._step_hook:
            self._reset_envs()
        # Set `_queue` to None during collection, so that an exception discards the partial queue.
        queue, self._queue = self._get_rollout_queue(), None

        def on_step(actions: Any, clipped_actions: Any, new_obs: Any, *results: Any) -> None:
            self.num_timesteps += self.n_envs
            self._last_obs = new_obs
            if self._step_hook:
                self._step_hook(actions, clipped_actions, new_obs, *results)

        def compute_log_probs(episodes: Episodes) -> FloatArray:
            return setup.backend.compute_log_probs(self._validate_episodes(episodes))

        with setup.backend.seed_torch(self._stream, self._n_updates):
            sampler = setup.backend.make_sampler(self._stream, self.n_envs)
            collection_bounds = setup.n_episodes, setup.max_episode_length
            step_env = get_step_function(queue.env) if self._cached_setup else queue.env.step
            collect(
                queue,
                self._last_obs,
                sampler,
                step_env,
                *collection_bounds,
                on_step,
                self._record_episode,
            )
        if self.n_envs > 1:
            queue.record_log_probs(compute_log_probs)
        episodes = queue.pop_batch(setup.n_episodes)
        self._queue, self._n_rollouts = queue, self._n_rollouts + 1
        # With one env in `learn`, every importance ratio is 1, so `log_probabilities` is not
        # needed.
        if self.n_envs > 1 or self._cached_setup:
            return episodes
        return episodes._replace(log_probabilities=compute_log_probs(episodes))

    def train(self, episodes: Episodes) -> None:
        """Run one update.

        :param episodes: a batch from `collect`, or one that you constructed
        """
        setup = self._cached_setup or self._create_setup()
        batch = self._validate_episodes(episodes)
        if setup.options.leave_one_out and len(batch.lengths) < 2:
            raise ValueError("baseline='leave-one-out' needs at least 2 episodes")
        compute_advantages = None
        if not _has_default_advantages(self):
            # Copy the batch, since compiled code does not repeat the bounds checks on its indices.
            log_probs = batch.log_probabilities if len(batch.log_probabilities) else None
            validated_episodes = Episodes(*batch)._replace(log_probabilities=log_probs)
            compute_advantages = partial(self.compute_advantages, deepcopy(validated_episodes))
        scheduled_values = self.scheduled()
        try:
            with setup.backend.seed_torch(self._stream, self._n_updates):
                metrics = setup.backend.update(
                    batch, setup.options, *scheduled_values, compute_advantages
                )
            self._record_updates(metrics, 1)
        finally:
            if not (self._cached_setup and has_default_logging(self)):
                self._sync_policy_weights()

    def compute_advantages(
        self, episodes: Episodes, returns: FloatArray, baselines: FloatArray
    ) -> FloatArray:
        """Compute each step's advantage. Override this to change the estimator and nothing else.

        The result is then scaled, discounted and clipped as the parameters specify, and the critic
        still trains on `returns`. An override keeps the compiled networks, but the env is stepped.

        :param episodes: the batch
        :param returns: [step]: G_t, as set by `returns`, `gamma` and `gae_lambda`; it includes the
            novelty bonus, which `episodes.rewards` does not
        :param baselines: [step]: b_t, as set by `baseline`; by default the critic's V(s_t) + U(t)
        :return: [step]: A_t
        """
        return returns - baselines

    def scheduled(self) -> tuple[float, float]:
        """Evaluate the schedules for the current batch.

        :return: the learning rate and the exploration coefficient β, before they decay with the
            update count and the visit counts
        """
        progress_remaining = self._current_progress_remaining
        learning_rate = settings.evaluate_schedule(
            "learning_rate", self.learning_rate, progress_remaining
        )
        ent_coef = settings.evaluate_schedule("ent_coef", self.ent_coef, progress_remaining)
        if self.ent_schedule == "anneal" and not callable(self.ent_coef):
            ent_coef = compute_annealed_value(ent_coef, progress_remaining)
        return learning_rate, ent_coef

    @property
    def batch_episodes(self) -> int:
        """N: `episodes_per_update`, or the number of envs if that is larger."""
        return settings.get_batch_episodes(vars(self))

    @property
    def backend_reason(self) -> str:
        """A sentence that says which backend and rollout path `learn` uses, and why."""
        if fallback_reason := get_backend_fallback_reason(self.policy, self.backend):
            return f"The torch backend runs, because {fallback_reason}."
        if fallback_reason := self._read_env_models()[1]:
            return f"The compiled backend runs, and the env is stepped because {fallback_reason}."
        return "The compiled backend runs, and simulates the env from its tables."

    def _has_default_methods(self) -> bool:
        return _is_unmodified(self)


_has_default_advantages = make_unmodified_check(REINFORCE, "compute_advantages")
_is_unmodified = make_unmodified_check(
    REINFORCE, "collect", "train", "compute_advantages", "scheduled", "_update_info_buffer"
)
