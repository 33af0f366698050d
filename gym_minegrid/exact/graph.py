"""Directed graphs, given as two arrays: each edge's source and its target."""

from math import isqrt
from typing import Any

import numpy as np
lazy from scipy.sparse import csr_array
lazy from scipy.sparse.csgraph import (
    breadth_first_order,
    connected_components,
    reverse_cuthill_mckee,
)

from gym_minegrid.mdp.model import Indices, Mask

# Up to these edge and level counts, a NumPy breadth-first search is faster than importing SciPy.
MAX_NUMPY_EDGES, MAX_NUMPY_LEVELS = 100_000, 250


def _build_graph(source: Indices, target: Indices, node_count: int) -> Any:
    coordinates = source.astype(np.int32), target.astype(np.int32)
    return csr_array((np.ones(len(source), np.bool_), coordinates), (node_count, node_count))


def search_breadth_first(first_edge: Indices, target: Indices, seed_mask: Mask) -> tuple[Any, Any]:
    """Search a CSR graph from an extra last node, the parent of every seed.

    :return: the nodes in the order visited, and each node's parent, which is negative if none
    """
    root = len(seed_mask)
    target = np.concatenate([target, np.flatnonzero(seed_mask)], dtype=np.int32)
    first_edge = np.concatenate([first_edge, [len(target)]], dtype=np.int32)
    graph: Any = csr_array((np.ones(len(target)), target, first_edge), (root + 1, root + 1))
    return breadth_first_order(graph, root)


def compute_distances(source: Indices, target: Indices, seed_mask: Mask) -> Indices:
    """The fewest edges from any seed to each node, or -1 where there is no path."""
    if len(source) <= MAX_NUMPY_EDGES:
        distance = np.where(seed_mask, 0, -1)
        for level in range(MAX_NUMPY_LEVELS):
            frontier = target[(distance == level).take(source)]
            if not len(frontier := frontier[distance[frontier] < 0]):
                return distance
            distance[frontier] = level + 1
    graph, root = _build_graph(source, target, len(seed_mask)), len(seed_mask)
    visit_order, parent = search_breadth_first(graph.indptr, graph.indices, seed_mask)
    # Pointer jumping finds the depths in the search tree in log(depth) passes.
    depth, ancestor = (parent >= 0).astype(np.intp), np.where(parent < 0, root, parent)
    while ancestor[visit_order[-1]] != root:
        depth, ancestor = depth + depth.take(ancestor), ancestor.take(ancestor)
    return np.asarray(depth[:-1] - 1)


def find_descendants(source: Indices, target: Indices, seed_mask: Mask) -> Mask:
    """The seeds, and every node with a path from one."""
    if len(source) <= MAX_NUMPY_EDGES:
        return compute_distances(source, target, seed_mask) >= 0
    graph = _build_graph(source, target, len(seed_mask))
    return np.asarray(search_breadth_first(graph.indptr, graph.indices, seed_mask)[1][:-1] >= 0)


def find_ancestors(source: Indices, target: Indices, seed_mask: Mask) -> Mask:
    """The seeds, and every node with a path to one."""
    return find_descendants(target, source, seed_mask) if seed_mask.any() else seed_mask


def find_recurrent_nodes(source: Indices, target: Indices, exit_mask: Mask) -> Mask:
    """The nodes of the closed strongly connected components that contain none of `exit_mask`."""
    graph = _build_graph(source, target, len(exit_mask))
    _, component = connected_components(graph, connection="strong")
    transient_components = np.r_[
        component[exit_mask], component[source[component[source] != component[target]]]
    ]
    return np.isin(component, transient_components, invert=True)


def estimate_fill(source: Indices, target: Indices, node_count: int) -> int:
    """The envelope size in reverse Cuthill-McKee order, which predicts the cost of a sparse LU."""
    # A high-degree node is eliminated last, and adds one dense row and column.
    is_dense = np.bincount(np.r_[source, target], minlength=node_count) > 10 * isqrt(node_count)
    edge_mask = ~(is_dense[source] | is_dense[target])
    source, target = source[edge_mask], target[edge_mask]
    rank = reverse_cuthill_mckee(_build_graph(source, target, node_count)).argsort()
    source, target, row_widths = rank[source], rank[target], np.zeros(node_count, np.intp)
    np.maximum.at(row_widths, np.maximum(source, target), abs(source - target))
    return int(row_widths.sum() + is_dense.sum() * node_count)
