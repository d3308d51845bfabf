"""How far training has come."""

import dataclasses


@dataclasses.dataclass
class Progress:
    """The counters that a checkpoint stores. Every random draw of a run follows from them.

    Attributes:
        frames: Simulator steps, action repeat included, over all environments and workers.
        decisions: Actions taken, likewise.
        rounds: Steps of the collector, in each of which every environment adds one row.
        earning: The decisions made since learning began. They are what earns updates.
        updates: All updates, including `offline_updates`.
        evaluated: The step of the last evaluation.
        replay_position: How much of the replay on disk belongs to this state.
    """

    frames: int = 0
    decisions: int = 0
    rounds: int = 0
    earning: int = 0
    updates: int = 0
    offline_updates: int = 0
    seconds: float = 0.0
    evaluated: int = 0
    best_return: float | None = None
    replay_position: int = 0

    @property
    def step(self) -> int:
        """The axis of logs and evaluations: frames, after any updates on a dataset."""
        return self.offline_updates + self.frames
