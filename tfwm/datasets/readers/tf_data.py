"""Episodes as a `tf.data.Dataset`, in and out, with the names and steps of RLDS."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Rows
from tfwm.core.spaces import Leaf, Spaces, nest
from tfwm.datasets.assemble import assemble
from tfwm.datasets.boundaries import ends_set
from tfwm.datasets.episodes import Episodes, first_field, one_episode
from tfwm.datasets.fields import MAX_ROWS, Fields, reading
from tfwm.datasets.readers import arrays
from tfwm.datasets.table import Table

_SOURCE = "the tf.data.Dataset"
_INFINITE = -1  # tf.data.INFINITE_CARDINALITY
_ENDS = ("is_last", "is_terminal")
_FLAGS = ("is_first", *_ENDS, "is_unfinished")
_OPTIONAL = ("reward", "disturbance", *_FLAGS)

log = logging.getLogger("tfwm")


def read(dataset: Any) -> Table:
    if dataset.cardinality() == _INFINITE:
        raise UsageError(f"{_SOURCE} never ends. Leave out repeat(), or add take().")
    spaces, normalized = getattr(dataset, "_tfwm", (None, False))
    table = assemble(_episodes(dataset, spaces), "tf.data", _SOURCE)
    is_guess = (spaces or table.spaces).bounds_from_data
    spaces = dataclasses.replace(table.spaces, bounds_from_data=is_guess)
    return dataclasses.replace(table, spaces=spaces, normalized_actions=normalized)


def _episodes(dataset: Any, spaces: Spaces | None) -> Iterator[Episodes]:
    dropped = 0
    with reading(_SOURCE):
        for episode in dataset:
            steps = _steps(episode)
            observations, actions = (arrays.tree(x, steps[x]) for x in ("observation", "action"))
            fields = {x: arrays.field(x, steps[x]) for x in _OPTIONAL if x in steps}
            rewards, count = fields.get("reward"), len(first_field(actions))
            if (measured := fields.get("disturbance")) is not None:
                names = spaces.disturbance.elements if spaces and spaces.disturbance else ()
                measured = dataclasses.replace(measured, elements=names)
            terminated = ends_set(fields.get("is_terminal"))
            ended = terminated or ends_set(fields.get("is_last"))
            if any(x.flags()[:-1].any() for name, x in fields.items() if name in _ENDS):
                raise UsageError(f"An element of {_SOURCE} ends before its last step. Split it.")
            has_final = len(first_field(observations)) > count
            if ended and not has_final:  # The last step holds only the final observation.
                actions = _but_last(actions)
                if measured is not None:
                    measured = measured.found(measured.read()[:-1])
                if rewards is not None:
                    dropped += bool(rewards.scalars()[-1])
                    rewards = rewards.found(rewards.scalars()[:-1])
            unfinished = fields.get("is_unfinished")
            yield Episodes(
                observations,
                actions,
                rewards,
                *one_episode(first_field(actions), terminated),
                includes_final=ended or has_final,
                observation_leaves=spaces.observation if spaces else (),
                action_leaves=spaces.controls().action if spaces else (),
                disturbances=measured,
                unfinished=not (ended or has_final) if unfinished is None else ends_set(unfinished),
            )
    if dropped:
        log.warning(
            "%d episodes of %s have a reward in their last step, which RLDS does not count. If it "
            "is real, add the final observation as one more row of 'observation'.",
            dropped,
            _SOURCE,
        )


def write(table: Table) -> Any:
    import tensorflow as tf

    spaces, starts = table.spaces, np.flatnonzero(table.column("is_first"))

    def specs(leaves: tuple[Leaf, ...]) -> Any:
        return nest(leaves, [tf.TensorSpec([None, *x.shape], x.dtype) for x in leaves])

    def episodes() -> Iterator[dict[str, Any]]:
        columns = table.columns | {"is_unfinished": table.unfinished}
        for places in np.split(table.locate(np.arange(len(table))), starts[1:]):
            steps = _as_steps(spaces, {key: x[places] for key, x in columns.items()})
            yield {name: steps[name] for name in signature}

    action = specs(spaces.action)
    signature = {"observation": specs(spaces.observation)}
    signature |= action if spaces.disturbances else {"action": action}
    signature |= {"reward": tf.TensorSpec([None])} if table.has_rewards else {}
    signature |= dict.fromkeys(_FLAGS, tf.TensorSpec([None], tf.bool))
    dataset = tf.data.Dataset.from_generator(episodes, output_signature=signature)
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(len(starts)))
    dataset._tfwm = spaces, table.normalized_actions  # What tensors do not declare, such as bounds.
    return dataset


def _as_steps(spaces: Spaces, rows: Rows) -> dict[str, Any]:
    """One episode's rows, with each action and reward beside the observation that it follows."""
    rows |= {key: np.roll(rows[key], -1, 0) for key in ("action", "reward")}
    rows = {key: x[~rows["is_padding"]] for key, x in rows.items()}
    action = spaces.nest_action(rows["action"])
    inputs = action if spaces.disturbances else {"action": action}
    return rows | {"observation": spaces.nest_observation(rows)} | inputs


def _steps(episode: Any) -> Mapping[str, Any]:
    steps = episode.get("steps", episode) if isinstance(episode, Mapping) else episode
    if hasattr(steps, "element_spec"):
        steps = next(iter(steps.batch(MAX_ROWS)), None)
    if not isinstance(steps, Mapping) or not {"observation", "action"} <= steps.keys():
        found = ", ".join(steps) if isinstance(steps, Mapping) else type(steps).__name__
        raise UsageError(
            f"Each element of {_SOURCE} must be an episode: a dict with 'observation' and 'action' "
            f"for every step, or with those under 'steps'. It has: {found}. Rename them with map()."
        )
    return steps


def _but_last(fields: Fields) -> Fields:
    return {path: field.found(field.read()[:-1]) for path, field in fields.items()}
