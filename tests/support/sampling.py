"""Choosing few of a test's cases, such that each value of each `parametrize` still occurs."""

import collections


def _values_of(item):
    values = []
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0].split(",") if isinstance(mark.args[0], str) else mark.args[0]
        values.append(tuple((name, id(item.callspec.params[name.strip()])) for name in names))
    return values


def sample(items):
    """Return the cases to run. The least used values go first, so they meet in varied ways."""
    values, uses, chosen = {item: _values_of(item) for item in items}, collections.Counter(), []
    while fresh := [item for item in items if not all(uses[value] for value in values[item])]:
        chosen.append(min(fresh, key=lambda item: sum(uses[value] for value in values[item])))
        uses.update(values[chosen[-1]])
    return chosen or items
