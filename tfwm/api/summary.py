"""The table that `Agent.summary` prints."""

import collections

from tfwm.agents.assembly import Assembly
from tfwm.agents.transfer import module_of
from tfwm.config.registry import method_of
from tfwm.envs.overview import summarize
from tfwm.execution.hardware import describe


def trained_parameters(assembly: Assembly) -> dict[str, int]:
    """Counts by module, of the weights that an optimiser trains: so without slow copies."""
    trained = {id(weight) for optimizer in assembly.optimizers for weight in optimizer.weights}
    counts: dict[str, int] = collections.Counter()
    for name, variable in assembly.scope.variables.items():
        if id(variable) in trained:
            counts[module_of(name) or name] += variable.shape.num_elements()
    return counts


def summary_lines(assembly: Assembly) -> list[str]:
    config, counts = assembly.config, trained_parameters(assembly)
    lines = [f"tfwm agent: {config.method}, on {describe(assembly.execution)}"]
    if method_of(config).behaviors:
        lines.append(f"Behaviour: {config.behavior}; collecting with: {config.expl_behavior}")
    for name, spaces in assembly.tasks:
        lines += [name, *(f"  {line}" for line in summarize(spaces, config.observation.image_size))]
    rows = [*counts.items(), ("Total", sum(counts.values()))]
    return [*lines, "Trained parameters", *(f"  {name:<28}{count:>12,}" for name, count in rows)]
