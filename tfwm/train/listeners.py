"""What the training loop tells others, and the progress bar that listens."""

import sys

from tqdm.auto import tqdm

from tfwm.core.rows import Array
from tfwm.storage.checkpoints import Progress
from tfwm.storage.metrics import Record


class Listener:
    """Every method is optional."""

    @property
    def wants_videos(self) -> bool:
        """Whether videos are worth making even with no run directory to write them to."""
        return False

    @property
    def watches_updates(self) -> bool:
        """Whether it needs `begin_update` and `end_update`, for which each update is awaited."""
        return False

    def begin_training(self, first_epoch: int, epochs: int) -> None:
        """`epochs` evaluation periods are to come, numbered from `first_epoch`."""

    def end_training(self) -> None: ...

    def filmed(self, name: str, step: int, frames: Array) -> None:
        """With each video, uint8 [T, H, W, 3]."""

    def begin_period(self) -> None:
        """An evaluation period starts."""

    def begin_update(self) -> None: ...

    def end_update(self, metrics: Record) -> None: ...

    def advanced(self, progress: Progress) -> None:
        """After each step and each update."""

    def logged(self, record: Record) -> None:
        """With each line of metrics."""

    def end_period(self, record: Record) -> None:
        """With the period's means and its evaluation."""

    def wants_stop(self) -> bool:
        return False


class ProgressBar(Listener):
    """Steps, speed, time left and the latest returns. Into a file, it writes now and then."""

    def __init__(self, start: int, total: int, unit: str) -> None:
        interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(
            initial=start,
            total=total,
            unit=f" {unit}",
            mininterval=0.5 if interactive else 10,
            miniters=0,
            smoothing=0.05 if interactive else 0.5,
            dynamic_ncols=True,
        )
        self._shown: dict[str, str] = {}

    def advanced(self, progress: Progress) -> None:
        self._shown["updates"] = str(progress.updates)
        self._bar.set_postfix(self._shown, refresh=False)
        self._bar.update(min(progress.step, self._bar.total) - self._bar.n)

    def logged(self, record: Record) -> None:
        names = {"train_return": "return", "eval_return": "eval", "held_out_error": "held_out"}
        self._shown |= {name: f"{record[key]:.4g}" for key, name in names.items() if key in record}
        self._bar.set_postfix(self._shown, refresh=False)

    def close(self) -> None:
        self._bar.close()
