"""`minegrid watch` with saved models, and with envs that render themselves."""

import base64
import io
import json
import pickle
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from PIL import Image
from sb3_contrib import QRDQN
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common import envs
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from typer.testing import CliRunner

from minegrid_agents import REINFORCE, action_probabilities
from minegrid_cli.main import app
from minegrid_cli.model_file import load_model
from minegrid_cli.windows.sources import load_scene

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
CARTPOLE, GRID = "CartPole-v1", "MineGrid6x6-v0"
STORED_ENVS = {
    "one-hot": "Corridor7-v0",
    "table": "Corridor7-v0",
    "pendulum": "Pendulum-v1",
    "dict": "Bits-v0",
    "image": "Images-v0",
    "format-1": str(STORED_DIRECTORY / "format-1/map.txt"),
    "format-2": str(STORED_DIRECTORY / "format-2/machine.npz"),
}


@pytest.fixture(autouse=True)
def headless_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    monkeypatch.chdir(tmp_path)
    for name, entry_point in {
        "Bits-v0": lambda: envs.BitFlippingEnv(n_bits=3),
        "Images-v0": lambda: envs.FakeImageEnv(screen_height=36, screen_width=36),
    }.items():
        monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, entry_point))


def run_watch(source, env):
    return CliRunner().invoke(app, ["watch", str(source), "--env", env, "--out", "a.gif"])


def get_error(source, env):
    result = run_watch(source, env)
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1), result.output
    assert f".load('{source}')" in result.stderr
    return result.stderr


def run_episode(scene):
    while not scene.finished:
        scene.update(0.5)
    return scene


@pytest.mark.parametrize("algorithm", [REINFORCE, A2C, PPO, DQN])
def test_greedy_episode_matches_the_original_model(algorithm):
    policy_kwargs = {"net_arch": [8, 5], "activation_fn": th.nn.ELU}
    model = algorithm("MlpPolicy", CARTPOLE, policy_kwargs=policy_kwargs, seed=0)
    model.save("model.zip")
    env = gym.make(CARTPOLE)
    observation, done = env.reset(seed=3)[0], False
    while not done:
        observation, _, *done_flags, _ = env.step(model.predict(observation, deterministic=True)[0])
        done = any(done_flags)
    scene = run_episode(load_scene("model.zip", CARTPOLE, 3, True))
    assert np.array_equal(scene.observation, observation)
    loaded_policy = load_model(Path("model.zip"), env).policy
    assert str(loaded_policy) == str(model.policy)


@pytest.mark.parametrize("observation", ["position", "one-hot", "state"])
def test_grid_model_opens_in_the_grid_viewer(observation):
    model = PPO("MlpPolicy", gym.make(GRID, observation=observation), seed=0)
    model.save("model.zip")
    [panel] = load_scene("model.zip", None, 0, False).panels
    assert panel.policy == pytest.approx(action_probabilities(model))


def test_state_dependent_exploration_is_restored():
    model = PPO("MlpPolicy", "Pendulum-v1", use_sde=True, policy_kwargs={"squash_output": True})
    model.save("model.zip")
    loaded_model = load_model(Path("model.zip"), gym.make("Pendulum-v1"))
    actions = [m.predict(np.ones(3), deterministic=True)[0] for m in (model, loaded_model)]
    assert actions[0] == actions[1]


@pytest.mark.parametrize(
    "path",
    sorted(STORED_DIRECTORY.rglob("*.zip")),
    ids=lambda path: str(path.relative_to(STORED_DIRECTORY)),
)
def test_released_model_runs_in_the_viewer(path):
    env = STORED_ENVS.get(path.parts[-3] if path.stem == "model" else path.stem, GRID)
    scene = load_scene(str(path), env, 0, False)
    scene.update(0.5)
    assert (scene.rollouts[0].steps if hasattr(scene, "rollouts") else scene.step_count) > 0


@pytest.mark.parametrize("source", ["optimal", "random", "model.zip"])
def test_toy_text_gif_is_reproducible(source):
    A2C("MlpPolicy", "FrozenLake-v1", seed=0).save("model.zip")
    gifs = []
    for _ in range(2):
        assert run_watch(source, "FrozenLake-v1").exit_code == 0
        gifs.append(Path("a.gif").read_bytes())
    assert gifs[0] == gifs[1]
    assert Image.open("a.gif").n_frames > 2


@pytest.mark.filterwarnings("ignore:.*render_modes")
def test_env_with_no_render_modes_shows_observations(monkeypatch):
    monkeypatch.setattr(envs.BitFlippingEnv, "metadata", {"gamma": 0.9})
    assert run_watch("random", "Bits-v0").exit_code == 0


def test_optimal_toy_text_policy_attains_the_optimum():
    scene = run_episode(load_scene("optimal", "CliffWalking-v1", 0, False))
    assert (scene.episode_return, scene.outcome) == (-13, "terminated")


def test_reinforce_respects_action_masks():
    # An infeasible action is executed as action 0, and only action 0 has a reward.
    mdp_arrays = {"transitions": np.ones((1, 3, 1)), "rewards": [[1, 0, -np.inf]], "gamma": 0.9}
    np.savez("masked.npz", **mdp_arrays)
    model = REINFORCE("TabularPolicy", gym.make("FiniteMDP-v0", **mdp_arrays))
    model.policy.theta.data[0] = th.tensor([-50.0, 0, 50])
    model.save("model.zip")
    scene = load_scene("model.zip", "masked.npz", 0, False)
    scene.update(5)
    assert (scene.step_count > 0, scene.episode_return) == (True, 0)


def test_random_policy_respects_action_masks():
    # The uniform policy has mean reward 1/2 over the 2 feasible actions, and 9/10
    # over all 10 actions.
    np.savez("masked.npz", transitions=np.ones((1, 10, 1)), rewards=[[1, 0, *[-np.inf] * 8]])
    scene = load_scene("random", "masked.npz", 0, False)
    scene.update(100)
    assert scene.episode_return / scene.step_count == pytest.approx(0.5, abs=0.1)


class MarkerPayload:
    def __reduce__(self):
        return Path.touch, (Path("marker").resolve(),)


def replace_entries(entries):
    with zipfile.ZipFile("model.zip") as archive:
        entries = {name: archive.read(name) for name in archive.namelist()} | entries
    with zipfile.ZipFile("model.zip", "w") as archive:
        for name, entry_bytes in entries.items():
            archive.writestr(name, entry_bytes)


def test_nothing_is_unpickled():
    policy_kwargs = {"activation_fn": th.nn.ReLU}
    A2C("MlpPolicy", CARTPOLE, policy_kwargs=policy_kwargs, seed=0).learn(5).save("model.zip")
    payload = base64.b64encode(pickle.dumps(MarkerPayload())).decode()
    th.save(MarkerPayload(), tensor_buffer := io.BytesIO())
    model_data = json.loads(zipfile.Path("model.zip", "data").read_text())
    for key, value in model_data.items():
        if isinstance(value, dict) and ":serialized:" in value and key != "policy_class":
            value[":serialized:"] = payload
    unused_entries = "policy.optimizer.pth", "pytorch_variables.pth"
    replace_entries(
        {"data": json.dumps(model_data)} | dict.fromkeys(unused_entries, tensor_buffer.getvalue())
    )
    assert run_watch("model.zip", CARTPOLE).exit_code == 0
    replace_entries({"policy.pth": tensor_buffer.getvalue()})
    assert "UnpicklingError" in get_error("model.zip", CARTPOLE)
    model_data["policy_class"][":serialized:"] = payload
    replace_entries({"data": json.dumps(model_data)})
    assert "not standard" in get_error("model.zip", CARTPOLE)
    assert not Path("marker").exists()

    pickle.loads(base64.b64decode(payload))  # positive control: unpickling creates the marker
    assert Path("marker").exists()


@pytest.mark.parametrize("algorithm", [REINFORCE, A2C, DQN])
def test_only_normalized_observations_are_rejected(algorithm):
    env = DummyVecEnv([lambda: gym.make("Corridor7-v0", observation="one-hot")])
    options = {"seed": 0} | ({"backend": "torch"} if algorithm is REINFORCE else {})
    algorithm("MlpPolicy", env, **options).learn(20).save("raw.zip")
    algorithm("MlpPolicy", VecNormalize(env), **options).learn(20).save("normalized.zip")
    assert load_scene("raw.zip", "Corridor7-v0", 0, False).panels[0].policy.shape == (7, 2)
    assert "VecNormalize.load" in get_error("normalized.zip", "Corridor7-v0")


class CustomActivation(th.nn.ReLU):
    pass


def test_unsupported_files_are_explained():
    A2C("MlpPolicy", CARTPOLE).save("model.zip")
    assert "env's is Discrete(n=36" in get_error("model.zip", GRID)
    assert "observation_space is Box(shape=[4]" in get_error("model.zip", "Acrobot-v1")
    A2C("MlpPolicy", CARTPOLE, policy_kwargs={"activation_fn": CustomActivation}).save("custom.zip")
    assert "CustomActivation" in get_error("custom.zip", CARTPOLE)
    QRDQN("MlpPolicy", CARTPOLE, buffer_size=1).save("qrdqn.zip")
    assert "sb3_contrib.qrdqn" in get_error("qrdqn.zip", CARTPOLE)
    Path("truncated.zip").write_bytes(Path("model.zip").read_bytes()[:500])
    assert "not a complete" in get_error("truncated.zip", CARTPOLE)
