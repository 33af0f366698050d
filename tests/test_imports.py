from graphlib import TopologicalSorter

import grimp

PACKAGES = "gym_minegrid", "minegrid_agents", "minegrid_benchmarks", "minegrid_cli"


def test_import_graph_is_acyclic():
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    # Exclude packages: `from package import module` depends only on `module`, not
    # on the package's imports.
    modules = {name for name in graph.modules if not graph.find_children(name)}
    imports = {name: graph.find_modules_directly_imported_by(name) & modules for name in modules}
    assert {*TopologicalSorter(imports).static_order()} == modules  # a cycle raises CycleError
    importers = graph.find_modules_that_directly_import("minegrid_agents.reinforce")
    assert importers == {"minegrid_agents", "minegrid_agents.population"}
