"""Says the worst findings during training, once each."""

import logging
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from tfwm.core.config.keys import to_settings
from tfwm.core.config.schema import Config
from tfwm.run.findings import Finding, History, diagnose
from tfwm.run.metrics import read_metrics

_COUNTERS = ("step", "frames", "updates", "train_episodes")
_ENDINGS = ("_return", "_error", "/skipped")

log = logging.getLogger("tfwm")


class Alerts:
    """Goes on from the log in `run`, and does not repeat what that already shows."""

    def __init__(self, config: Config, run: Path | None) -> None:
        self._settings, self._run = to_settings(config), run
        self._records: list[dict[str, Any]] = []
        for record in read_metrics(run) if run else ():
            self.add(record)
        self._said = {finding.name for finding in self._urgent()}

    def add(self, record: Mapping[str, Any]) -> None:
        kept = (key for key in record if key in _COUNTERS or key.endswith(_ENDINGS))
        self._records.append({key: record[key] for key in kept})

    def check(self) -> None:
        for finding in self._urgent():
            if finding.name in self._said:
                continue
            self._said.add(finding.name)
            advice = finding.advice[0]
            if self._run:
                advice += f" For more, run: {shlex.join(['tfwm', 'report', str(self._run)])}"
            with tqdm.external_write_mode():
                log.warning("%s. %s %s", finding.title, finding.evidence, advice)

    def _urgent(self) -> list[Finding]:
        return [x for x in diagnose(History(self._records, self._settings)) if x.urgent]
