"""Joins the tables of several datasets into one."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.spaces import Spaces, bounds
from tfwm.datasets.action_fitting import with_bounds
from tfwm.datasets.columns import column_writers, slabs
from tfwm.datasets.frames import FrameColumn
from tfwm.datasets.observations import (
    MOST_TASKS,
    fit_observations,
    is_instruction,
    task_leaf,
    task_numbers,
)
from tfwm.datasets.table import SAME_RATE, Period, Table

log = logging.getLogger("tfwm")


def pool(tables: Sequence[Table]) -> Table:
    tables = _with_common_task_numbers(_with_common_instructions(tables))
    spaces = _common_spaces(tables)
    cameras = {key: column.dtype for table in tables for key, column in table.cameras.items()}
    writers = {key: writer for key, writer in column_writers(spaces).items() if key not in cameras}
    for table in tables:
        for key, writer in writers.items():
            for slab in slabs((len(table), *writer.shape)):
                writer.append(table.columns[key][table.locate(np.arange(slab.start, slab.stop))])
    columns: dict[str, Any] = {key: writer.finish() for key, writer in writers.items()}
    for key, dtype in cameras.items():
        pieces = [(table.columns[key], table.locate(np.arange(len(table)))) for table in tables]
        columns[key] = FrameColumn.join(pieces, dtype)
    if not (has_rewards := all(table.has_rewards for table in tables)):
        columns["reward"] = np.zeros(len(columns["reward"]), np.float32)
    return Table(
        "+".join(dict.fromkeys(table.format for table in tables)),
        spaces,
        columns,
        has_rewards,
        normalized_actions=all(table.normalized_actions for table in tables),
        unfinished=np.concatenate([table.is_unfinished for table in tables]),
        period=_common_period(tables),
    )


def _common_period(tables: Sequence[Table]) -> Period | None:
    periods = sorted(table.period for table in tables if table.period)
    if len({period.unit for period in periods}) != 1:
        return None
    if (high := periods[-1].length) > SAME_RATE * (low := periods[0].length):
        raise UsageError(
            f"One log has steps of {low:.3g}, and another of {high:.3g}. Each row counts as an "
            "equal step, so give the period to resample them to."
        )
    return periods[0]


def _with_common_instructions(tables: Sequence[Table]) -> list[Table]:
    """Where some datasets tell their tasks apart, one that cannot has a task of its own."""
    blanks = {
        key: task_leaf(leaf.path, {0: "no task given"}) if leaf.categories else leaf
        for table in tables
        for key, leaf in table.spaces.observations.items()
        if is_instruction(leaf)
    }
    filled = []
    for table in tables:
        rows, keys = len(table.columns["is_first"]), {leaf.key("obs") for leaf in table.fields}
        for key in blanks.keys() - keys:
            zeros = np.zeros((rows, *blanks[key].shape), blanks[key].stored_dtype)
            table = table.observing({blanks[key]: zeros})
        filled.append(table)
    return filled


def _with_common_task_numbers(tables: Sequence[Table]) -> Sequence[Table]:
    """One number for each text. A task keeps the one that it has, unless another has taken it."""
    leaves = [x for table in tables for x in table.fields if x.categories]
    if len(leaves) < len(tables) or len({(x.low, x.categories) for x in leaves}) == 1:
        return tables
    texts: dict[int, str] = {}
    for leaf in leaves:
        for text, number in task_numbers(leaf).items():
            if text not in texts.values():
                is_free = number not in texts and 0 <= number < MOST_TASKS
                texts[number if is_free else max(texts, default=-1) + 1] = text
    pooled = task_leaf(leaves[0].path, texts)
    log.info("The pooled tasks have these values of '%s': %s.", pooled.label, texts)
    observed = [pooled] if len(texts) > 1 and pooled.choices[0] <= MOST_TASKS else []
    fitted = []
    for table in tables:
        others = [leaf for leaf in table.spaces.observation if not leaf.categories]
        fitted.append(fit_observations(table, others + observed, "a dataset", "the pool"))
    return fitted


def _common_spaces(tables: Sequence[Table]) -> Spaces:
    first = tables[0].spaces
    low, high = bounds(first.action)
    for number, table in enumerate(tables[1:], start=2):
        spaces, name = table.spaces, f"dataset {number}"
        if spaces.action_size == first.action_size:
            lowest, highest = bounds(spaces.action)
            low, high = np.minimum(low, lowest), np.maximum(high, highest)
            # Bounds that were read off the data differ by chance, so they are not compared.
            alike = with_bounds(spaces.action, *bounds(first.action))
            spaces = dataclasses.replace(spaces, action=alike)
        first.require_same(spaces, "dataset 1", name)
        if spaces.columns != first.columns:
            raise UsageError(
                f"Only one of dataset 1 and {name} stores its images as bytes. "
                "Convert both to the same type."
            )
    repeats = sorted({table.spaces.action_repeat or 0 for table in tables} - {0})
    if len(repeats) > 1:
        raise UsageError(
            f"The datasets were recorded with action_repeat {repeats[0]} and {repeats[1]}, so "
            "their steps last for different times. Use datasets that share one."
        )
    limits = [table.spaces.episode_length or 0 for table in tables]
    return Spaces(
        first.observation,
        with_bounds(first.action, low, high),
        max(limits) if all(limits) else None,
        max(repeats, default=None),
        bounds_from_data=any(table.spaces.bounds_from_data for table in tables),
        disturbances=first.disturbances,
    )
