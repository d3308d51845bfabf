"""No module imports itself by way of others, even from inside a function."""

import graphlib

import grimp


def test_there_is_no_import_cycle():
    graph = grimp.build_graph(
        "tfwm", "benchmarks", exclude_type_checking_imports=True, cache_dir=None
    )
    assert {"tfwm.api.agent", "benchmarks.speed"} <= graph.modules
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # Raises a CycleError that names the modules.
