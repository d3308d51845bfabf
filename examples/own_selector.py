"""A replay selector of your own: half of each batch is about the best rewards so far.

    tfwm train --task gym_Pendulum-v1 --selector examples/own_selector.py:Rewarding

Its constructor takes `selector_args`, as in `--selector_args.best 50`.
"""

import numpy as np

import tfwm


class Rewarding(tfwm.Selector):
    """Draws a `share` of the rows from the `best` rewarded ones, which helps if those are rare."""

    def __init__(self, best: int = 100, share: float = 0.5) -> None:
        self.best, self.share = best, share
        self.favourites, self.known = np.zeros(0, np.int64), 0

    def sample(self, source: tfwm.RowSource, count: int, rng: np.random.Generator) -> np.ndarray:
        held = source.held
        new = np.arange(max(self.known, held.start), held.stop)
        rows = np.concatenate([self.favourites[self.favourites >= held.start], new])
        reward = np.where(source.column("is_first", rows), -np.inf, source.column("reward", rows))
        self.favourites, self.known = rows[np.argsort(reward)[-self.best :]], held.stop
        uniform = rng.integers(held.start, held.stop, count)
        return np.where(rng.random(count) < self.share, rng.choice(self.favourites, count), uniform)
