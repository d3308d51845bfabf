"""Everything that training changes: networks, counters and replay. It runs and writes nothing."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from tfwm.agents.assembly import Assembly
from tfwm.agents.transfer import cover_action_bounds, require_same_pixels, transfer
from tfwm.config.keys import flatten, override, to_settings
from tfwm.config.registry import method_of
from tfwm.config.schema import Config
from tfwm.core.errors import UsageError
from tfwm.core.images import sized_like
from tfwm.core.rows import Rows, concatenate_rows, index_rows
from tfwm.core.tasks import Task
from tfwm.nn.optimizer import cosine_decay
from tfwm.offline.trained import decay_steps
from tfwm.replay.buffer import Replay
from tfwm.storage.checkpoints import Checkpoint, Progress, read_agent
from tfwm.storage.provenance import Provenance, describe_code
from tfwm.storage.settings import learning_changes

KEPT_STARTS = 32

log = logging.getLogger("tfwm")


class TrainingState:
    def __init__(self, config: Config, tasks: Sequence[Task], start: Checkpoint | None) -> None:
        """A new agent, or with `start` one that goes on from there under `config`."""
        other = read_agent(config.init_from) if config.init_from and not start else None
        self.assembly = Assembly(config, tasks)
        if other and not tasks[0].spaces.has_images:
            self.assembly = self.assembly.suited_to(other.weights)
        self.progress, self.provenance = Progress(), Provenance()
        self.replays: list[Replay] = []
        self.starts: Rows = {}
        if start:
            self.restore(start)
            return
        self.assembly.require_trainable()
        if other:
            require_same_pixels(config.init_from, other.tasks[0].spaces, tasks[0].spaces)
            same_reward = (other.config.reward, other.tasks) == (config.reward, tuple(tasks))
            if transfer(self.assembly, other.weights, other.config, same_reward=same_reward):
                self.provenance.unshown_effects = other.provenance.unshown_effects
        self.provenance.code = describe_code(config)

    @classmethod
    def load(cls, checkpoint: Checkpoint, changes: Mapping[str, Any]) -> Self:
        """For use away from its run: it writes nowhere, and needs no other worker."""
        config = override(
            checkpoint.config,
            {"logdir": "", "callbacks": [], "strategy": "single"} | flatten(changes),
        )
        state = cls(config, checkpoint.tasks, checkpoint)
        state._take_rates(flatten(changes))
        return state

    def restore(self, checkpoint: Checkpoint) -> None:
        """Goes on from `checkpoint` under this agent's own config."""
        self.assembly.set_weights(checkpoint.weights, "the checkpoint")
        self.progress, self.replays, self.starts = checkpoint.progress, [], checkpoint.starts
        self.provenance = checkpoint.provenance
        config, count = self.assembly.config, float(self.progress.updates)
        self._take_rates(learning_changes(to_settings(checkpoint.config), to_settings(config)))
        shares = [float(cosine_decay(count, decay_steps(c))) for c in (checkpoint.config, config)]
        if method_of(config).reads("offline") and shares[1] > shares[0]:
            log.warning(
                "The learning rates had decayed to %.0f%%, and under the new budget they go back "
                "up to %.0f%%. A new run with that budget decays them only once.",
                *(100 * share for share in shares),
            )

    def rebuild(self, config: Config) -> None:
        """Goes on under other execution settings."""
        weights = self.assembly.get_weights()
        self.assembly = Assembly(config, self.assembly.tasks)
        self.assembly.set_weights(weights, "the agent")

    def decay_rates_over(self, updates: int) -> None:
        """Makes that the budget, if this is a method whose learning rates decay over it."""
        for optimizer in self.assembly.optimizers:
            if optimizer.decay_steps:
                optimizer.decay_steps = updates
                self.assembly.config = override(self.assembly.config, {"updates": updates})

    def take_tasks(self, tasks: Sequence[Task]) -> None:
        """Goes on with the same tasks, whose action bounds or rewards may have changed."""
        cover_action_bounds(self.assembly, tasks, self.progress.updates)
        before, now = (
            [(spaces.rewarded, spaces.action) for _, spaces in each]
            for each in (self.assembly.tasks, tasks)
        )
        if now == before:
            return
        had_rewards = self.assembly.tasks[0].spaces.rewarded
        if self.progress.updates and had_rewards and not tasks[0].spaces.rewarded:
            raise UsageError(
                "The data has no rewards, and this agent's policy would go stale without them. Set "
                "reward to path.py:name, or start a new agent on the data with init_from."
            )
        self.assembly.tasks = tuple(tasks)
        self.rebuild(self.assembly.config)

    def checkpoint(self) -> Checkpoint:
        assembly, progress = self.assembly, dataclasses.replace(self.progress)
        weights = assembly.stored_weights()
        return Checkpoint(
            assembly.config, assembly.tasks, progress, weights, self.starts, self.provenance
        )

    def note_starts(self, rows: Rows) -> None:
        """Keeps the first few episode starts among the first task's `rows` [B, T, ...]."""
        keys = list(self.assembly.tasks[0].spaces.observations)
        if len(self.starts.get(keys[0], ())) < KEPT_STARTS and rows["is_first"].any():
            # A reset delivers nothing, which tells it from the place where a replay wraps round.
            resets = rows["is_first"] & (rows["reward"] == 0) & ~rows["action"].any(-1)
            found = sized_like({key: rows[key][resets] for key in keys}, self.starts, 1)
            joined = concatenate_rows([self.starts, found]) if self.starts else found
            self.starts = index_rows(joined, slice(KEPT_STARTS)) if len(joined[keys[0]]) else {}

    def _take_rates(self, changed: Iterable[str]) -> None:
        """The optimisers hold the checkpoint's rates, which a change of a rate's key replaces."""
        if any(key.endswith((".lr", "_lr")) for key in changed):
            for optimizer in self.assembly.optimizers:
                optimizer.learning_rate = optimizer.configured_rate
