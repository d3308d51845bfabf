"""Finds the run that a command or a `fit` goes on with, and its settings. No TensorFlow."""

import dataclasses
import hashlib
import itertools
import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from tfwm.config.keys import Settings, merge, to_config, to_settings
from tfwm.config.loading import built_in, is_file, load_config, requested, resolve_preset
from tfwm.config.schema import Config
from tfwm.config.validation import check_behaviors
from tfwm.config.yaml_files import plain
from tfwm.core.errors import UsageError
from tfwm.storage.checkpoints import Checkpoint, read_agent, read_latest
from tfwm.storage.provenance import edited_files, require_same_code, with_recorded_paths
from tfwm.storage.settings import (
    MAY_CHANGE,
    StoredSettings,
    learning_changes,
    listing,
    read_settings,
    require_same_learning,
)
from tfwm.storage.trust import objection

log = logging.getLogger("tfwm")


@dataclasses.dataclass(frozen=True)
class Request:
    """What a user asked for.

    Attributes:
        chosen: The settings of their own files, flags and keywords, without the presets'.
    """

    presets: Sequence[str]
    chosen: Settings

    @classmethod
    def read(cls, presets: Sequence[str], overrides: Mapping[str, Any]) -> "Request":
        return cls(built_in(presets), requested(presets, overrides, only_typed=True))

    def settings(self, *, pixels: bool) -> Settings:
        """What a new run would have."""
        return to_settings(check_behaviors(load_config(self.presets, self.chosen, pixels=pixels)))


@dataclasses.dataclass(frozen=True)
class StoredRun:
    path: Path
    stored: StoredSettings
    checkpoint: Checkpoint

    @classmethod
    def read(cls, path: Path) -> "StoredRun | None":
        """None if there is no run, or one that never saved and so has nothing to lose."""
        stored = read_settings(path)
        checkpoint = stored and read_latest(path)
        return cls(path, stored, checkpoint) if stored and checkpoint else None

    @property
    def chosen(self) -> list[str]:
        """The keys that its user set, as opposed to the defaults of its day."""
        return self.stored.chosen

    def is_answer_to(self, request: Request) -> bool:
        """Whether it is the same experiment: every key that either user chose is equal."""
        changes = self._departures(request, to_settings(self.checkpoint.config))
        return {*self.chosen, *request.chosen}.isdisjoint(changes)

    def resume(self, request: Request, *, trust: bool) -> Config:
        """Its settings with what is now asked for. Says which it keeps that a new run would not."""
        before, settings = self.stored.settings, dict(self.stored.settings)
        # Only what other presets would change: a later version may have retuned the run's own.
        stored, given = requested(self.stored.presets, {}), requested(request.presets, {})
        merge(settings, {key: value for key, value in given.items() if value != stored.get(key)})
        merge(settings, request.chosen)
        config = check_behaviors(to_config(settings))
        require_same_learning(self.path, before, config, self.checkpoint.provenance.code)
        if kept := self._departures(request, before):
            kept.sort(key=lambda key: key not in self.chosen)
            log.warning("Keeping the run's %s.", listing(f"{k} {plain(before[k])}" for k in kept))
        if self.stored.retired:
            log.warning("The run trains on under today's rules: %s.", listing(self.stored.retired))
        provenance = self.checkpoint.provenance
        config = with_recorded_paths(config, provenance, request.chosen)
        # --trust overcomes both objections, so the user must see both before giving it.
        untrusted = "" if trust else objection(config, self.path, request.chosen)
        try:
            require_same_code(self.path, provenance, config, trust=trust)
        except UsageError as error:
            raise UsageError(f"{error}\n{untrusted}".strip()) from None
        if untrusted:
            raise UsageError(untrusted)
        return config

    def _departures(self, request: Request, settings: Settings) -> list[str]:
        """The keys in which `settings` differ from what a new run of `request` would have."""
        fresh = request.settings(pixels=self._has_images)
        return learning_changes(fresh, settings, self.checkpoint.provenance.code)

    @property
    def _has_images(self) -> bool:
        return self.checkpoint.tasks[0].spaces.has_images


def default_run(
    config: Config, presets: Sequence[str], request: Request
) -> tuple[Path, StoredRun | None]:
    """The directory for a command with no `logdir`, and the run in it.

    It is named after the task, the presets and the seed. If another experiment has that name, a
    digest of the user's own settings is added, and for each further version of its code a number.
    """
    subjects = config.task or [Path(path).stem for path in config.dataset]
    names = [Path(task).name.replace(".py:", "_") if ".py:" in task else task for task in subjects]
    names += sorted(Path(name).stem if is_file(name) else resolve_preset(name) for name in presets)
    name = re.sub(r"[^\w.-]+", "_", "-".join([*names, f"seed{config.seed}"]))[-200:]
    settings = to_settings(config)
    chosen = [
        (key, plain(settings[key])) for key in sorted(request.chosen) if key not in MAY_CHANGE
    ]
    usual = Path("logdir", name)
    other = Path("logdir", f"{name}-{hashlib.sha256(repr(chosen).encode()).hexdigest()[:6]}")
    versions = itertools.chain([other], (Path(f"{other}-{n}") for n in itertools.count(2)))
    taken = list(itertools.takewhile(Path.exists, versions))
    notice = ""
    for path in [*reversed(taken), usual]:
        run = StoredRun.read(path)
        if run and path == usual and not run.is_answer_to(request):
            notice = notice or f"{usual} holds a run with other settings."
        elif run and (edited := edited_files(run.checkpoint.provenance, config)):
            notice = notice or (
                f"{path} was trained with another version of {' and '.join(edited)}, so this is a "
                f"new run. To go on with that one, add --logdir {path} --trust."
            )
        else:
            return path, run
    log.warning("%s", notice)
    return Path(f"{other}-{len(taken) + 1}") if taken else other, None


def open_agent(
    source: str | os.PathLike[str],
    which: Literal["latest", "best"],
    exempt: Collection[str],
    *,
    trust: bool,
) -> Checkpoint:
    """A run's or saved agent's checkpoint, with code that is its own and safe to run.

    Args:
        exempt: The keys whose stored value will not be used.
    """
    checkpoint = read_agent(source, which)
    exempt = [*exempt, "callbacks"]  # They belong to the run, and are left behind with it.
    checkpoint.config = with_recorded_paths(checkpoint.config, checkpoint.provenance, exempt)
    if not trust and (untrusted := objection(checkpoint.config, source, exempt)):
        raise UsageError(untrusted)
    for file in edited_files(checkpoint.provenance, checkpoint.config):
        log.warning("%s was trained with another version of %s.", source, file)
    return checkpoint
