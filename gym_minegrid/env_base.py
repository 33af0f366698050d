"""The MDP, observation space and rendering that the single env and the vector env share."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import logger, spaces
from numpy.typing import NDArray

from gym_minegrid.maps.layout import format_layout
from gym_minegrid.mdp.model import MDP, Mask
from gym_minegrid.validation import validate_choice, validate_float
from gym_minegrid.world import Tile, World
lazy from gym_minegrid.drawing.renderer import Renderer

OBSERVATION_MODES = ("position", "one-hot", "state")
METADATA: dict[str, Any] = {"render_modes": ["human", "rgb_array", "ansi"], "render_fps": 4}


def make_invalid_action_error(problem: World | MDP, action: object) -> ValueError:
    valid_actions_text = f"0 to {problem.n_actions - 1}"
    if isinstance(problem, World):
        valid_actions_text = ", ".join(
            f"{index} ({name})" for index, name in enumerate(problem.action_names)
        )
    return ValueError(f"invalid action {action!r:.60}; the valid actions are {valid_actions_text}")


class MDPEnvMixin:
    """Stores an env's MDP. Only `gamma` is assignable, so tables derived from it stay valid."""

    metadata: dict[str, Any]
    render_mode: str | None

    def _setup_problem(
        self, problem: World | MDP, observation: str, render_mode: str | None
    ) -> spaces.Space[Any]:
        """Store the arguments, and return the observation space of a single env."""
        self._observation_mode = validate_choice("observation", observation, OBSERVATION_MODES)
        if render_mode is not None:
            validate_choice("render_mode", render_mode, METADATA["render_modes"])
        self.render_mode = render_mode
        self._renderer: Renderer | None = None
        self._problem = problem
        mdp = problem.mdp if isinstance(problem, World) else problem
        if observation == "state" and not mdp.shows_state:
            mdp = replace(mdp, observation=np.arange(mdp.n_states), n_observations=mdp.n_states)
        self._set_mdp(mdp)
        if mdp.action_masks is not None and not hasattr(self, "action_masks"):
            # An instance attribute, because agents detect a masked env with `hasattr`.
            self.action_masks = self._get_action_masks
        self._observes_index = observation == "position" and mdp.shows_state
        if observation == "one-hot":
            return spaces.Box(0, 1, (mdp.n_observations,), np.float32)
        observation_count = (
            mdp.n_states << mdp.n_pickups if observation == "state" else mdp.n_observations
        )
        if observation_count > np.iinfo(np.int64).max:
            raise ValueError(
                f"observation='state' cannot index the states of {mdp.n_pickups} lightning cells "
                "in 64 bits; use fewer, or observation='position'"
            )
        return spaces.Discrete(observation_count)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_renderer": None}  # pygame objects cannot be pickled

    @property
    def mdp(self) -> MDP:
        return self._mdp

    @property
    def world(self) -> World:
        """The MDP with its tiles, for drawing."""
        if not isinstance(self._problem, World):
            raise AttributeError("this env has no `world`: an MDP made of arrays has no tiles")
        return self._problem

    @property
    def observation_mode(self) -> str:
        return self._observation_mode

    @property
    def gamma(self) -> float:
        """The discount, which the solver and REINFORCE read. `step` does not apply it."""
        return float(self.metadata.get("gamma", self._mdp.gamma))

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self._set_mdp(replace(self._mdp, gamma=validate_float("gamma", gamma, 0, 1)))

    def _get_action_masks(self) -> Mask:
        """Return the feasible actions: [action], or [env, action] for a vector env."""
        assert self._mdp.action_masks is not None
        return np.array(self._mdp.action_masks[self._get_states()])

    def _get_states(self) -> Any:
        raise NotImplementedError

    def _set_mdp(self, mdp: MDP) -> None:
        self._mdp = mdp
        self._problem = replace(self._problem, mdp=mdp) if isinstance(self._problem, World) else mdp
        self.metadata = self.metadata | {"gamma": mdp.gamma}

    def _render_state(self, state: int, collected: int) -> NDArray[np.uint8] | str | None:
        render_mode, world = self.render_mode, self._problem
        if render_mode == "ansi":
            return _format_state(world, state, collected)
        if render_mode is None:
            logger.warn("render() draws nothing: pass a render_mode to gym.make")
        elif not isinstance(world, World):
            logger.warn("render() draws nothing: an MDP made of arrays has no tiles")
        else:
            self._renderer = self._renderer or Renderer(world)
            if render_mode == "rgb_array":
                return self._renderer.render_frame(state, collected)
            self._renderer.show(state, collected, self.metadata["render_fps"])
        return None

    def _close_renderer(self) -> None:
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None


def _format_state(problem: World | MDP, state: int, collected: int) -> str:
    if not isinstance(problem, World):
        return f"state {state}\n"
    tiles = problem.tiles.copy()
    for pickup, cell in enumerate(problem.pickup_cells):
        if collected >> pickup & 1:
            tiles.flat[cell] = Tile.FLOOR
    layout_text = format_layout(tiles)
    robot_index = state + state // tiles.shape[1]  # each preceding row adds one newline character
    return f"{layout_text[:robot_index]}R{layout_text[robot_index + 1 :]}\n"
