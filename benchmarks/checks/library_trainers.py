"""Unmodified libraries, each given only an env id."""

from functools import partial

import gymnasium as gym
import torch
from torch import nn
lazy import sb3_contrib
lazy import stable_baselines3 as sb3
lazy from stable_baselines3.common.env_util import make_vec_env
lazy from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

STEP_COUNT = 50_000


def train_sb3(name, env_id, n_envs=1, normalise=False, subprocesses=False, **options):
    subprocess_options = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    env = make_vec_env(
        partial(gym.make, env_id), n_envs, **(subprocess_options if subprocesses else {})
    )
    algorithm = getattr(sb3_contrib if name == "MaskablePPO" else sb3, name)
    try:
        training_env = VecNormalize(env) if normalise else env
        algorithm("MlpPolicy", training_env, device="cpu", **options).learn(STEP_COUNT)
    finally:
        env.close()


def build_network(input_size, output_size):
    return nn.Sequential(nn.Linear(input_size, 64), nn.Tanh(), nn.Linear(64, output_size))


class ExclusiveDoneFlagsWrapper(gym.Wrapper):
    """Never sets both flags. skrl bootstraps whenever `truncated` is set."""

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated and not terminated, info


def train_skrl(env_id, wrapper=ExclusiveDoneFlagsWrapper, normalise_values=False, **options):
    from skrl.agents.torch.ppo import PPO
    from skrl.envs.wrappers.torch import wrap_env
    from skrl.memories.torch import RandomMemory
    from skrl.models.torch import CategoricalMixin, DeterministicMixin, Model
    from skrl.resources.preprocessors.torch import RunningStandardScaler
    from skrl.trainers.torch import SequentialTrainer

    env = wrap_env(wrapper(gym.make(env_id)), verbose=False)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}

    def build_model(mixin, output_size):
        class Network(mixin, Model):
            def __init__(self):
                Model.__init__(self, **spaces, device="cpu")
                mixin.__init__(self)
                self.layers = build_network(self.num_observations, output_size)

            def compute(self, inputs, role):
                return self.layers(inputs["observations"]), {}

        return Network()

    models = {"policy": build_model(CategoricalMixin, env.action_space.n)}
    models["value"] = build_model(DeterministicMixin, 1)
    options |= {"rollouts": 1024, "experiment": {"write_interval": 0, "checkpoint_interval": 0}}
    if normalise_values:
        options["value_preprocessor"] = RunningStandardScaler
        options["value_preprocessor_kwargs"] = {"size": 1, "device": "cpu"}
    memory = RandomMemory(memory_size=1024, num_envs=1, device="cpu")
    agent = PPO(models=models, memory=memory, cfg=options, device="cpu", **spaces)
    config = {"timesteps": STEP_COUNT, "headless": True, "disable_progressbar": True}
    SequentialTrainer(
        env=env, agents=agent, cfg=config | {"close_environment_at_exit": False}
    ).train()


def train_torchrl(env_id):
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl.envs import GymWrapper
    from torchrl.modules import OneHotCategorical, ProbabilisticActor, TanhNormal, ValueOperator
    from torchrl.objectives import ClipPPOLoss
    from torchrl.objectives.value import GAE

    base_env = gym.make(env_id)
    env, observation_size = GymWrapper(base_env), base_env.observation_space.shape[0]
    if isinstance(base_env.action_space, gym.spaces.Box):
        layers = build_network(observation_size, 2 * base_env.action_space.shape[0])
        layers, distribution_keys, distribution = (
            layers.append(NormalParamExtractor()),
            ["loc", "scale"],
            TanhNormal,
        )
    else:
        layers = build_network(observation_size, base_env.action_space.n)
        distribution_keys, distribution = ["logits"], OneHotCategorical
    actor = ProbabilisticActor(
        TensorDictModule(layers, ["observation"], distribution_keys),
        in_keys=distribution_keys,
        distribution_class=distribution,
        return_log_prob=True,
        default_interaction_type="random",
    )
    critic = ValueOperator(build_network(observation_size, 1), in_keys=["observation"])
    estimator, loss_module = (
        GAE(gamma=0.99, lmbda=0.95, value_network=critic),
        ClipPPOLoss(actor, critic),
    )
    optimizer = torch.optim.Adam(loss_module.parameters(), 3e-4)
    for _ in range(STEP_COUNT // 640):
        with torch.no_grad():
            rollout = estimator(env.rollout(640, actor, break_when_any_done=False))
        for _ in range(4):
            for indices in torch.randperm(640).chunk(4):
                losses = loss_module(rollout[indices])
                optimizer.zero_grad()
                sum(
                    losses[f"loss_{name}"] for name in ("objective", "critic", "entropy")
                ).backward()
                optimizer.step()


# Maps each case name to a function that takes an env id and an action space type.
CASES = {
    "SB3 PPO": (partial(train_sb3, "PPO"), "discrete"),
    "SB3 PPO, Box, VecNormalize": (
        partial(train_sb3, "PPO", n_envs=4, n_steps=256, normalise=True),
        "box",
    ),
    "SB3 PPO, MultiDiscrete, subprocesses": (
        partial(train_sb3, "PPO", n_envs=2, n_steps=256, subprocesses=True, ent_coef=0.01),
        "multidiscrete",
    ),
    "SB3 PPO, target_kl, clip_range_vf": (
        partial(train_sb3, "PPO", n_steps=512, target_kl=0.02, clip_range_vf=0.2),
        "discrete",
    ),
    "SB3 PPO, gSDE": (
        partial(train_sb3, "PPO", n_steps=512, use_sde=True, sde_sample_freq=4),
        "box",
    ),
    "SB3 A2C": (partial(train_sb3, "A2C"), "discrete"),
    "SB3 A2C, Box, VecNormalize": (partial(train_sb3, "A2C", n_envs=4, normalise=True), "box"),
    "SB3 MaskablePPO": (partial(train_sb3, "MaskablePPO", n_steps=512), "discrete"),
    "TorchRL PPO": (train_torchrl, "discrete"),
    "TorchRL PPO, TanhNormal": (train_torchrl, "box"),
    "skrl PPO": (partial(train_skrl, time_limit_bootstrap=True), "discrete"),
    "skrl PPO, value normaliser": (
        partial(train_skrl, time_limit_bootstrap=True, normalise_values=True),
        "discrete",
    ),
    "skrl PPO, both flags set": (
        partial(train_skrl, wrapper=gym.Wrapper, time_limit_bootstrap=True),
        "discrete",
    ),
    "skrl PPO, no time_limit_bootstrap": (train_skrl, "discrete"),
}
FAULTY_CASES = {
    "skrl PPO, both flags set": "past the end",
    "skrl PPO, no time_limit_bootstrap": "reset observation",
}
CORRECT_CASES = [name for name in CASES if name not in FAULTY_CASES]


def build_case(name):
    train, action_type = CASES[name]
    return train, {"gamma": 0.99, "actions": action_type}
