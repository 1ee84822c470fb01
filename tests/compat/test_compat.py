"""Standing in for bitsandbytes. Each case has a process of its own, as the choice is global."""

import importlib
import inspect
import os
import signal
import subprocess
import sys
import textwrap

import pytest

import nybble
from nybble.cli import main

from support.processes import run_python

MODULES = [
    *("", ".functional", ".nn", ".nn.modules", ".nn.parametrize", ".utils"),
    *(".autograd", ".autograd._functions", ".optim", ".optim.optimizer"),
    *(
        f".optim.{name}"
        for name in (
            "adagrad",
            "adam",
            "adamw",
            "ademamix",
            "lamb",
            "lars",
            "lion",
            "rmsprop",
            "sgd",
        )
    ),
]
NOT_WANTED = {
    # Handles to its native libraries.
    *(
        "CUBLAS_Context",
        "lib",
        "backends",
        "cextension",
        "consts",
        "cuda_specs",
        "cpu_ops",
        "cuda_ops",
        "default_ops",
    ),
    # Steps of its layers' own forward and load.
    *("maybe_rearrange_weight", "get_hvalue"),
}


def public_names(module):
    """What a module defines, or what a package offers; not what either only imports to use."""
    is_package = hasattr(module, "__path__")
    for name, item in vars(module).items():
        home = getattr(
            item, "__name__" if inspect.ismodule(item) else "__module__", module.__name__
        )
        is_own = home == module.__name__ or (is_package and home.startswith("bitsandbytes"))
        if is_own and not name.startswith("_") and name not in {*NOT_WANTED, "T"}:
            yield name, item


def callables(name, theirs, ours):
    if inspect.isfunction(theirs):
        yield name, theirs, ours
    elif inspect.isclass(theirs):
        for key in vars(theirs):
            if (key[0] != "_" or key in ("__init__", "__new__")) and key not in NOT_WANTED:
                assert hasattr(ours, key), f"{name}.{key} is missing"
                # Only autograd calls `backward`.
                if inspect.isroutine(getattr(theirs, key)) and key != "backward":
                    yield f"{name}.{key}", getattr(theirs, key), getattr(ours, key)


def accepts_every_call_of(theirs, ours):
    wanted, given = (list(inspect.signature(item).parameters.values()) for item in (theirs, ours))
    if not any(item.kind == item.POSITIONAL_OR_KEYWORD for item in given[1:]) and len(given) > 1:
        return True  # it takes anything, and passes it on
    wanted = [item for item in wanted if item.kind == item.POSITIONAL_OR_KEYWORD]
    return (
        len(given) >= len(wanted)
        and all(
            first.name == second.name
            and (
                first.default == second.default
                or first.default is first.empty
                or inspect.isclass(first.default)
            )
            for first, second in zip(wanted, given, strict=False)
        )
        and all(
            item.default is not item.empty or "VAR" in item.kind.name
            for item in given[len(wanted) :]
        )
    )


@pytest.mark.parametrize("path", MODULES)
def test_every_public_name_has_its_signature(bnb, path):
    theirs, ours = (importlib.import_module(top + path) for top in ("bitsandbytes", "nybble"))
    names = dict(public_names(theirs))
    assert names or path == ".autograd"
    assert [name for name in names if not hasattr(ours, name)] == []
    pairs = [pair for name in names for pair in callables(name, names[name], getattr(ours, name))]
    assert [name for name, *pair in pairs if not accepts_every_call_of(*pair)] == []


def test_both_libraries_live_in_one_process_and_install_then_refuses(bnb):
    assert bnb.nn.Linear4bit is not nybble.nn.Linear4bit
    assert not nybble.compat.is_installed()
    with pytest.raises(RuntimeError, match=r"imported already.*`nybble run`"):
        nybble.compat.install()
    assert sys.modules["bitsandbytes"] is bnb


INSTALLING = """
    import importlib.machinery, importlib.metadata, importlib.util, pickle, sys
    import torch
    import nybble

    if sys.argv[1] == "absent":
        find = importlib.machinery.PathFinder.find_spec
        def hiding(name, *rest):
            spec = find(name, *rest)
            return None if name == "bitsandbytes" and "compat" not in spec.origin else spec
        importlib.machinery.PathFinder.find_spec = hiding
        from transformers.utils import is_bitsandbytes_available
        assert not is_bitsandbytes_available()

    nybble.compat.install()
    nybble.compat.install()
    assert "bitsandbytes" not in sys.modules
    assert "nybble" in importlib.metadata.metadata("bitsandbytes")["Summary"]
    assert importlib.util.find_spec("bitsandbytes.nn.modules") is not None
    assert importlib.util.find_spec("bitsandbytes.nn.nothing") is None
    assert sys.argv[1] != "absent" or is_bitsandbytes_available()

    import bitsandbytes.optim.optimizer
    from bitsandbytes.autograd._functions import MatMul4Bit
    from bitsandbytes.nn.modules import Params4bit
    assert bitsandbytes.__version__ == importlib.metadata.version("bitsandbytes") == "0.50.2"
    assert (MatMul4Bit, Params4bit) == (nybble.MatMul4Bit, nybble.nn.Params4bit)
    assert bitsandbytes.optim.optimizer is nybble.optim.optimizer
    assert nybble.nn.__spec__.name == "nybble.nn" and nybble.__version__ != "0.50.2"
    optimizer = bitsandbytes.optim.AdamW8bit([torch.nn.Parameter(torch.ones(3))])
    assert type(pickle.loads(pickle.dumps(optimizer))) is nybble.optim.AdamW8bit
    for layer in (nybble.nn.Linear4bit(64, 8), nybble.nn.Embedding8bit(8, 8)):
        assert any(kind.__module__.startswith("bitsandbytes") for kind in type(layer).__mro__)
        assert b"bitsandbytes" not in pickle.dumps(layer)
"""


@pytest.mark.parametrize("original", ["present", "absent"])
def test_install_resolves_imports_and_metadata(original):
    result = run_python("-c", textwrap.dedent(INSTALLING), original)
    assert result.returncode == 0, result.stderr


CHILD = "import importlib.metadata as m; print(m.metadata('bitsandbytes')['Summary'])"


@pytest.mark.parametrize("form", ["script", "module"])
def test_run_passes_arguments_and_the_exit_code_and_reaches_children(tmp_path, form):
    (tmp_path / "program.py").write_text(
        "import subprocess, sys\n"
        "print(__name__, sys.argv[1:], 'torch' in sys.modules, flush=True)\n"
        f"subprocess.run([sys.executable, '-c', {CHILD!r}])\n"
        "sys.exit(7)\n"
    )
    program = [tmp_path / "program.py"] if form == "script" else ["-m", "program"]
    words = ["-m", "x y", "--help", "--", "--version"]
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    result = run_python("-m", "nybble", "run", *program, *words, PYTHONPATH=path)
    assert result.stdout == f"__main__ {words} False\nnybble, standing in for bitsandbytes\n"
    assert result.returncode == 7


def test_run_passes_signals(tmp_path):
    (script := tmp_path / "wait.py").write_text("print('up', flush=True); input()")
    command = [sys.executable, "-m", "nybble", "run", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"up\n"
        process.terminate()
        assert process.wait() == -signal.SIGTERM


@pytest.mark.parametrize(
    "launcher",
    [
        ["torchrun", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", "0"],
        ["accelerate", "launch", "--cpu", "--num_processes", "1"],
    ],
    ids=lambda words: words[0],
)
def test_run_works_through_launchers(tmp_path, launcher):
    (script := tmp_path / "child.py").write_text(CHILD)
    result = run_python("-m", "nybble", "run", *launcher, script)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("standing in") == (2 if launcher[0] == "torchrun" else 1)


def test_run_names_what_it_cannot_find(capsys):
    assert main(["run", "no-such-program.py"]) == 127
    assert "no script or command 'no-such-program.py'" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["run"])
