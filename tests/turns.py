"""`@pytest.mark.in_turns(name, *values)` thins a test's product of parameters to a Latin square.

The `values` of the parameter `name`, by default all of them, take turns: each combination of the
other parameters runs with one, and its neighbours along any axis with the next.
"""

from collections import defaultdict

import pytest

jit_or_graph = pytest.mark.in_turns("compiled", "jit", "graph")


def _axes(item):
    """The names of its parameters. Those that one mark sets together are one axis."""
    axes = {name: (name,) for name in item.callspec.params}
    for mark in item.iter_markers("parametrize"):
        if not isinstance(names := mark.args[0], str):
            axes.update(dict.fromkeys(names, tuple(names)))
    return set(axes.values())


def _out_of_turn(items, name, *values):
    items = [item for item in items if not values or item.callspec.params[name] in values]
    places, sums = defaultdict(dict), []
    for item in items:
        point = {axis: tuple(id(item.callspec.params[n]) for n in axis) for axis in _axes(item)}
        sums.append(sum(places[a].setdefault(value, len(places[a])) for a, value in point.items()))
    return [item for item, total in zip(items, sums) if total % len(places[(name,)])]


def out_of_turn(items):
    tests = defaultdict(list)
    for item in items:
        if item.get_closest_marker("in_turns"):
            tests[item.function].append(item)
    return {
        item
        for cases in tests.values()
        for item in _out_of_turn(cases, *cases[0].get_closest_marker("in_turns").args)
    }
