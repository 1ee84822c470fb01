"""nybble's public names, signatures and flags. Run as a script, this prints their snapshot."""

import importlib
import inspect

from nybble.cli import build_parser

MODULES = [
    *("", ".autograd", ".compat", ".diagnostics", ".errors", ".functional", ".models", ".nn"),
    *(".nn.parametrize", ".optim", ".optim.optimizer", ".research", ".research.nn", ".utils"),
]


def is_ours(item):
    return getattr(item, "__module__", "").startswith("nybble")


def public_names():
    """Yield each dotted name with its object, and the methods that a class itself defines."""
    for module in (importlib.import_module(f"nybble{path}") for path in MODULES):
        defined = [
            name
            for name, item in vars(module).items()
            if name[0] != "_" and getattr(item, "__module__", None) == module.__name__
        ]
        for name in getattr(module, "__all__", defined):
            yield (path := f"{module.__name__}.{name}"), (item := getattr(module, name))
            if inspect.isclass(item):
                methods = [key for key in vars(item) if key[0] != "_"]
                for key in (key for key in methods if inspect.isroutine(getattr(item, key))):
                    yield f"{path}.{key}", getattr(item, key)


def signature_of(item):
    """Return the parameters as text, without annotations; nothing if `item` has none of ours."""
    if not (callable(item) and is_ours(item)) or (
        inspect.isclass(item) and issubclass(item, Exception)
    ):
        return ""
    parameters = inspect.signature(item).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return str(inspect.Signature(bare))


def commands():
    (subparsers,) = build_parser()._subparsers._group_actions
    return subparsers.choices


def flags():
    for command, parser in commands().items():
        for action in parser._actions:
            yield from (f"nybble {command} {flag}" for flag in action.option_strings)


if __name__ == "__main__":
    print(*(name + signature_of(item) for name, item in public_names()), *flags(), sep="\n")
