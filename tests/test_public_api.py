"""Every public name is documented, and every call that ever worked still does.

To add new names to the snapshot: python tests/support/public_api.py > tests/fixtures/public_api.txt
"""

import ast
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from support.public_api import flags, is_ours, public_names, signature_of

NAMES = dict(public_names())
SNAPSHOT = (Path(__file__).with_name("fixtures") / "public_api.txt").read_text().splitlines()
SHAPE_OR_DTYPE = re.compile(r"shape|dtype|float|int\d|\[.+\]", re.IGNORECASE)


def parameters(signature):
    """Return the positional parameters and the keyword-only ones, each with its default."""
    found = ast.parse(f"def function{signature}: pass").body[0].args
    positional = [*found.posonlyargs, *found.args]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults
    pairs = (
        zip(positional, defaults, strict=True),
        zip(found.kwonlyargs, found.kw_defaults, strict=True),
    )
    positional, keywords = ([(a.arg, d and ast.unparse(d)) for a, d in kind] for kind in pairs)
    return positional, keywords, {item.arg for item in (found.vararg, found.kwarg) if item}


def accepts_every_call_of(old, new):
    (old_positional, old_keywords, old_rest), (positional, keywords, rest) = map(
        parameters, (old, new)
    )
    added = {*positional, *keywords} - {*old_positional, *old_keywords}
    return (
        positional[: len(old_positional)] == old_positional
        and set(old_keywords) <= {*positional, *keywords}
        and all(default is not None for _, default in added)
        and old_rest <= rest
    )


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("(a, b=1, d=0, *, c=2, e=None)", True),
        ("(a, b=1, c=2)", True),
        ("(a, b=2, *, c=2)", False),
        ("(x, b=1, *, c=2)", False),
        ("(a, d=0, b=1, *, c=2)", False),
        ("(a, b=1, *, c=2, d)", False),
        ("(a, b=1)", False),
    ],
)
def test_the_comparison_of_signatures(new, is_compatible):
    assert accepts_every_call_of("(a, b=1, *, c=2)", new) == is_compatible


def test_the_snapshot_still_holds():
    known_flags = set(flags())

    def holds(line):
        name, bracket, old = line.partition("(")
        if " " in name:
            return line in known_flags
        item = pkgutil.resolve_name(name)  # a method may have moved to a base class
        return not bracket or accepts_every_call_of(bracket + old, signature_of(item))

    assert len(SNAPSHOT) > 250
    assert [line for line in SNAPSHOT if not holds(line)] == []


def docstring_of(item):
    """A class needs its own, but a method may have that of the one it overrides."""
    text = vars(item).get("__doc__") if inspect.isclass(item) else inspect.getdoc(item)
    is_generated = text and text.startswith(f"{item.__name__}(")
    return "" if is_generated else text or ""


def test_every_public_name_has_a_docstring():
    documentable = {name: item for name, item in NAMES.items() if callable(item) and is_ours(item)}
    assert len(documentable) > 200
    assert [name for name, item in documentable.items() if not docstring_of(item)] == []


def test_a_function_of_tensors_gives_shapes_or_dtypes_or_names_one_that_does():
    others = {name.rpartition(".")[2] for name in NAMES}

    def is_vague(function):
        text = docstring_of(function)
        has_tensors = any("Tensor" in str(kind) for kind in function.__annotations__.values())
        refers = others.intersection(re.findall(r"`(\w+)`", text))
        return has_tensors and not refers and not SHAPE_OR_DTYPE.search(text)

    functions = {
        name: item
        for name, item in NAMES.items()
        if inspect.isfunction(item) and is_ours(item) and "." not in item.__qualname__
    }
    assert [name for name, function in functions.items() if is_vague(function)] == []


def test_released_module_paths_still_import():
    lines = (Path(__file__).with_name("fixtures") / "module_paths.txt").read_text().splitlines()
    assert len(lines) > 200
    for path, *names in map(str.split, lines):
        module = importlib.import_module(path)
        assert [name for name in names if not hasattr(module, name)] == [], path
