"""Arrays in memory, as `Dataset.from_arrays` takes them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.datasets.fields import Field, FieldPath, Fields

SOURCE = "the arrays"


def field(name: str, values: Any) -> Field:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise UsageError(f"'{name}' must be an array whose rows have one shape: {error}") from error
    return Field(SOURCE, name, array)


def tree(name: str, nest: Any, path: FieldPath = ()) -> Fields:
    """An array, or those in a possibly nested dict or tuple."""
    if not isinstance(nest, Mapping | tuple):
        return {path: field(name, nest)}
    if not nest:
        raise UsageError(f"'{name}' is empty. Give it at least one array.")
    fields: Fields = {}
    for key, member in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
        fields |= tree(f"{name}/{key}", member, (*path, key))
    return fields
