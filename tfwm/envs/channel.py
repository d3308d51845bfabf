"""Messages between a worker and its parent: a line of JSON, then raw arrays. Never a pickle."""

import json
import math
from multiprocessing.connection import Connection
from typing import Any, TypeAlias

import numpy as np

from tfwm.core.rows import Rows

Message: TypeAlias = tuple[dict[str, Any], Rows]


def send(connection: Connection, fields: dict[str, Any], arrays: Rows) -> None:
    layout = [(key, array.dtype.str, array.shape) for key, array in arrays.items()]
    header = json.dumps([fields, layout]).encode()
    connection.send_bytes(b"".join([header, b"\n", *(a.tobytes() for a in arrays.values())]))


def receive(connection: Connection) -> Message:
    """The next message, with read-only arrays. Raises EOFError if the other side has gone."""
    header, _, body = connection.recv_bytes().partition(b"\n")
    fields, layout = json.loads(header)
    arrays, offset = {}, 0
    for key, dtype, shape in layout:
        arrays[key] = np.frombuffer(body, dtype, math.prod(shape), offset).reshape(shape)
        offset += arrays[key].nbytes
    return fields, arrays
