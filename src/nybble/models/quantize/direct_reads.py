"""Finding the layers whose `.weight` a parent reads itself, and would find codes in.

This looks at the bytecode of each `forward` and of what it calls, as classes that were typed at a
prompt have no source.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from torch import nn

_LOOK_UPS = ("LOAD_ATTR", "LOAD_METHOD")
_HARMLESS = ("device", "is_cuda", "requires_grad")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# Their code is written with quantized layers in mind: a branch that reads a weight is one for
# another kernel or setting, and a function that names the dtype of codes allows for them.
_LIBRARIES = ("transformers", "transformers_modules", "peft", "torch")


class _Read(NamedTuple):
    owner: str | None  # the attribute before `.weight`; None after a variable, index or call
    names: frozenset[str]  # all that the function mentions
    is_guarded: bool


def read_directly(model: nn.Module) -> tuple[set[nn.Module], set[str | None]]:
    """Return the modules whose weight is read, and the last names of all whose weight may be."""
    modules, names = set[nn.Module](), set[str | None]()
    for parent in model.modules():
        cls: type = type(parent)
        for read in _reads_of(cls) if parent._modules else ():
            names.add(read.owner)
            modules.update(() if read.is_guarded else _meant_by(read, parent))
    return modules, names


def _meant_by(read: _Read, parent: nn.Module) -> Iterator[nn.Module]:
    if read.owner is not None:
        for name, module in parent.named_modules(remove_duplicate=False):
            if name.rpartition(".")[2] == read.owner:
                yield module
        return
    named = [child for name, child in parent.named_children() if name in read.names]
    waiting = named or list(parent.children())
    while waiting:
        yield (child := waiting.pop())
        waiting += child.children() if isinstance(child, _CONTAINERS) else ()


@functools.lru_cache(maxsize=1024)
def _reads_of(cls: type) -> list[_Read]:
    functions = _methods(cls, "forward")[:1]
    for function in functions:  # which grows
        functions += [x for x in dict.fromkeys(_callees(function, cls)) if x not in functions]
    return [read for function in functions for read in _reads_in(function)]


def _callees(function: Any, cls: type) -> Iterator[Any]:
    if "super" in function.__code__.co_names:
        yield from _methods(cls, function.__name__)
    for before, step, _, _ in _steps(function.__code__):
        if step.opname in _LOOK_UPS and _is_self(before):
            yield from _methods(cls, step.argval)[:1]
        elif step.opname == "LOAD_GLOBAL":
            callee = function.__globals__.get(step.argval)
            if inspect.isfunction(callee) and callee.__module__ == function.__module__:
                yield inspect.unwrap(callee)


def _reads_in(function: Any) -> Iterator[_Read]:
    steps = list(_steps(function.__code__))
    names = frozenset(step.argval for _, step, _, _ in steps if step.opname in _LOOK_UPS)
    is_library = str(function.__module__).partition(".")[0] in _LIBRARIES
    for before, step, after, in_branch in steps:
        is_weight = step.opname in _LOOK_UPS and step.argval == "weight" and not _is_self(before)
        if is_weight and after.argval not in _HARMLESS:
            owner = before.argval if before.opname in _LOOK_UPS else None
            yield _Read(owner, names, is_library and (in_branch or not owner or "uint8" in names))


def _methods(cls: type, name: str) -> list[Any]:
    """Return the functions behind a method or property, from the nearest base class on."""
    found = (vars(base).get(name) for base in cls.__mro__ if base is not nn.Module)
    plain: list[Any] = [getattr(item, "fget", getattr(item, "__func__", item)) for item in found]
    return [function for function in map(inspect.unwrap, plain) if inspect.isfunction(function)]


def _steps(code: CodeType) -> Iterator[tuple[Any, Any, Any, bool]]:
    """Yield each instruction between its neighbours, and whether a branch can jump over it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    branch_end = 0
    for before, step, after in zip([steps[-1], *steps], steps, steps[1:], strict=False):
        yield before, step, after, step.offset < branch_end
        if "JUMP" in step.opname:
            branch_end = max(branch_end, step.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a comprehension or a lambda
            yield from _steps(constant)


def _is_self(step: Any) -> bool:
    last = step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
    return last == "self" and step.opname != "LOAD_ATTR"  # BERT has a module of that name
