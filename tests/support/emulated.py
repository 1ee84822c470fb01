"""A native library for another processor, which runner.cpp calls in an emulator.

Each call copies the whole storage of its tensors there and back, so guard bytes keep their use.
"""

import array
import atexit
import ctypes
import functools
import struct
import subprocess
import threading
import weakref
from types import SimpleNamespace

import torch

from nybble.backends.batch import Batch
from nybble.backends.native.declarations import functions
from nybble.errors import BackendError

_WORDS, _ALIGNMENT = 24, 64
_FUNCTIONS = functions()
_HOLDING_ADDRESSES = "NybbleModel", "NybbleBlock", "NybbleLinear"  # as the optimizer's table does
_in_progress = threading.local()
_addressed = weakref.WeakSet()  # storages


def _tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Batch | tuple | list):
        for item in value.columns if isinstance(value, Batch) else value:
            yield from _tensors_in(item)


def noting_storages(binding):
    """Wrap a binding, since the addresses that it passes on do not tell their sizes."""

    @functools.wraps(binding)
    def wrapped(*args):
        storages = (tensor.untyped_storage() for tensor in _tensors_in(args))
        _in_progress.sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
        binding(*args)

    return wrapped


def noting_addresses(data_ptr):
    """Wrap `Tensor.data_ptr`, for the calls of a team, whose addresses lie within structs."""

    def wrapped(tensor):
        _addressed.add(tensor.untyped_storage())
        return data_ptr(tensor)

    return wrapped


class _Memory:
    """What one call can reach, laid out as the runner will hold it from `base` on."""

    def __init__(self, base, sizes):
        self._base, self.data = base, bytearray()
        self._storages = [
            (start, size, self._add(ctypes.string_at(start, size), start % _ALIGNMENT))
            for start, size in sizes.items()
            if size
        ]

    def _add(self, contents, misalignment=0):
        self.data += bytes(-len(self.data) % _ALIGNMENT + misalignment) + contents
        return len(self.data) - len(contents)

    def _moved(self, number):
        for start, size, offset in self._storages:
            if start <= number < start + size:
                return self._base + offset + number - start
        return number

    def word_for(self, declared, argument):
        if declared.kind != "pointer":
            return struct.pack("f4x" if declared.cname == "float" else "q", argument)
        if not isinstance(argument, bytes):
            return struct.pack("q", self._moved(argument or 0))
        if declared.item.kind != "struct" or declared.item.cname in _HOLDING_ADDRESSES:
            argument = array.array("q", map(self._moved, array.array("q", argument))).tobytes()
        return struct.pack("q", self._base + self._add(argument))

    def write_back(self, data):
        for start, size, offset in self._storages:
            # What has not changed may be read-only.
            if (contents := data[offset : offset + size]) != self.data[offset : offset + size]:
                ctypes.memmove(start, contents, size)


class EmulatedLibrary:
    def __init__(self, command):
        self._lock = threading.Lock()
        self._runner = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        atexit.register(self._runner.communicate)
        base, best_isa = self._read_line().split()
        self._base = int(base, 16)
        self.symbols = SimpleNamespace(
            nybble_best_isa=lambda: best_isa,
            nybble_open_team=lambda threads: threads,  # the runner opens one for each call
            nybble_close_team=lambda team: None,
            nybble_limit_openmp=torch.set_num_threads,
        )

    def _read_line(self):
        if not (line := self._runner.stdout.readline()):
            raise RuntimeError(f"{self._runner.args} ended with status {self._runner.wait()}")
        return line.strip()

    def call(self, name, *args):
        self._call(_in_progress.sizes, name, torch.get_num_threads(), *args)

    def call_in(self, team, name, *args):
        self._call({x.data_ptr(): x.nbytes() for x in _addressed}, name, team, *args)

    def _call(self, sizes, name, *args):
        memory, pairs = _Memory(self._base, sizes), zip(_FUNCTIONS[name].args, args, strict=True)
        words = [memory.word_for(declared, argument) for declared, argument in pairs]
        request = struct.pack(
            f"32sq{8 * _WORDS}s", name.encode(), len(memory.data), b"".join(words)
        )
        with self._lock:
            self._runner.stdin.write(request + memory.data)
            self._runner.stdin.flush()
            error = self._read_line()
            memory.write_back(self._runner.stdout.read(len(memory.data)))
        if error:
            raise BackendError(f"{name} failed: {error.decode()}")
