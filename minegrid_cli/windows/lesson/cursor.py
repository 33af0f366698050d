"""A playback position in a `History`. Each step has one frame in each of three phases."""

from typing import NamedTuple

from minegrid_cli.windows.lesson.history import History, Snapshot, StepRecord

PHASES = ROLLOUT, RETURN, UPDATE = "rollout", "return", "update"


class Cursor(NamedTuple):
    history: History
    episode: int = 0
    frame: int = 0  # frame index, which is 0 only before the first step of the first episode

    @property
    def steps(self) -> list[StepRecord]:
        return self.history.get_episode(self.episode)

    @property
    def frames(self) -> list[tuple[str, int]]:
        """The (phase, time step) of each frame in the episode. Returns are computed backward."""
        timesteps = range(len(self.steps))
        return [
            (phase, t)
            for phase in PHASES
            for t in (timesteps[::-1] if phase == RETURN else timesteps)
        ]

    @property
    def completed_episodes(self) -> int:
        return self.episode + (self.frame == len(PHASES) * len(self.steps))

    @property
    def snapshot(self) -> Snapshot:
        """The current parameters. An episode's updates are applied together, at its last frame."""
        return self.history.snapshots[self.completed_episodes]

    @property
    def phase_and_timestep(self) -> tuple[str, int]:
        """The current phase and time step; the phase is empty before the first frame."""
        return self.frames[self.frame - 1] if self.frame else ("", 0)

    def advance_frame(self) -> Cursor:
        if self.completed_episodes > self.episode:
            return Cursor(self.history, self.episode + 1, 1)
        return self._replace(frame=self.frame + 1)

    def advance_episode(self) -> Cursor:
        cursor = self.advance_frame()
        return cursor._replace(frame=len(cursor.frames))
