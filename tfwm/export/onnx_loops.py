"""Shortens an ONNX graph's loops, which ONNX Runtime optimises less well than the rest.

A planner's loops hold hundreds of tiny operators, so their number sets its speed.
"""

import itertools
from collections.abc import Iterator
from typing import Any


def simplify(graph: Any) -> None:
    """Computes nothing twice, and nothing inside a loop that does not change with it."""
    for index, body in enumerate(_bodies(graph)):
        _prefix_names(body, f"{index}/")
    constants: dict[Any, Any] = {}
    _simplify(graph, {}, {}, constants, is_loop=False)
    graph.initializer.extend(constants.values())


def _bodies(graph: Any) -> Iterator[Any]:
    """Every loop and branch in it, inner ones first."""
    for body in itertools.chain.from_iterable(map(_bodies_of, graph.node)):
        yield from _bodies(body)
        yield body


def _bodies_of(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _prefix_names(body: Any, prefix: str) -> None:
    """Bodies reuse names, which would clash once their nodes move."""
    values = [*body.input, *body.initializer]
    local = {x.name for x in values} | {name for node in body.node for name in node.output if name}
    for value in (*values, *body.output, *body.value_info):
        value.name = prefix + value.name if value.name in local else value.name
    for node in body.node:
        node.name = node.name and prefix + node.name
    for node in (node for graph in (body, *_bodies(body)) for node in graph.node):
        for names in (node.input, node.output):
            names[:] = [prefix + name if name in local else name for name in names]


def _simplify(
    graph: Any,
    names: dict[str, str],
    known: dict[Any, list[str]],
    constants: dict[Any, Any],
    *,
    is_loop: bool,
) -> list[Any]:
    """Returns the nodes that the enclosing graph must take over.

    Args:
        names: What stands in for each value that was dropped.
        known: The outputs of each computation that is in scope.
        constants: By their content. They all move to the outermost graph.
    """
    outputs = {x.name for x in graph.output}
    local = [x for x in graph.initializer if x.name in outputs or not x.raw_data]
    changing = {x.name for x in (*graph.input, *local)}
    for x in (x for x in graph.initializer if x.name not in changing):
        names[x.name] = constants.setdefault((x.data_type, *x.dims, x.raw_data), x).name
    kept: list[Any] = []
    hoisted: list[Any] = []

    def place(node: Any, *, stays: bool) -> None:
        stays = stays or not is_loop or not changing.isdisjoint(node.input)
        (kept if stays else hoisted).append(node)
        changing.update(node.output if stays else ())

    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        for body in (bodies := _bodies_of(node)):
            loops = node.op_type == "Loop"
            for moved in _simplify(body, names, dict(known), constants, is_loop=loops):
                place(moved, stays=False)
        # ONNX Runtime warns at every load if a loop reads a cast of a constant from outside.
        stays = bool(bodies) or node.op_type == "Cast" or not outputs.isdisjoint(node.output)
        key = node.op_type, *node.input, *(x.SerializeToString() for x in node.attribute)
        same = list(node.input) if node.op_type == "Identity" else known.get(key, [])
        if not stays and len(same) == len(node.output):
            names |= dict(zip(node.output, same, strict=True))
        else:
            known[key] = list(node.output)
            place(node, stays=stays)
    for field, remaining in ((graph.node, kept), (graph.initializer, local)):
        del field[:]
        field.extend(remaining)
    return hoisted
