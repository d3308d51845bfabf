"""Everything that training changes."""

import dataclasses

from tfwm.agents.assembly import Assembly
from tfwm.core.images import sized_like
from tfwm.core.rows import Rows, concatenate_rows, index_rows
from tfwm.data.replay import Replay
from tfwm.run.checkpoints import Checkpoint
from tfwm.run.progress import Progress
from tfwm.run.provenance import Provenance

KEPT_STARTS = 32


@dataclasses.dataclass
class TrainingState:
    assembly: Assembly
    progress: Progress = dataclasses.field(default_factory=Progress)
    replays: list[Replay] = dataclasses.field(default_factory=list)
    starts: Rows = dataclasses.field(default_factory=dict)
    provenance: Provenance = dataclasses.field(default_factory=Provenance)

    def checkpoint(self) -> Checkpoint:
        assembly, progress = self.assembly, dataclasses.replace(self.progress)
        weights = assembly.get_weights()
        return Checkpoint(
            assembly.config, assembly.tasks, progress, weights, self.starts, self.provenance
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        self.assembly.set_weights(checkpoint.weights, "the checkpoint")
        self.progress, self.replays, self.starts = checkpoint.progress, [], checkpoint.starts
        self.provenance = checkpoint.provenance

    def note_starts(self, rows: Rows) -> None:
        """Keeps the first few episode starts among the first task's `rows` [B, T, ...]."""
        keys = list(self.assembly.tasks[0].spaces.observations)
        if len(self.starts.get(keys[0], ())) < KEPT_STARTS and rows["is_first"].any():
            # A reset delivers nothing, which tells it from the place where a replay wraps round.
            resets = rows["is_first"] & (rows["reward"] == 0) & ~rows["action"].any(-1)
            found = sized_like({key: rows[key][resets] for key in keys}, self.starts, 1)
            joined = concatenate_rows([self.starts, found]) if self.starts else found
            self.starts = index_rows(joined, slice(KEPT_STARTS)) if len(joined[keys[0]]) else {}
