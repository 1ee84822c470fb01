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
from types import SimpleNamespace

import torch

from nybble.backends.batch import Batch
from nybble.backends.native.declarations import functions
from nybble.errors import BackendError

_WORDS, _ALIGNMENT = 24, 64
_FUNCTIONS = functions()
_in_progress = threading.local()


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
        if declared.item.kind != "struct":  # the optimizer's table, which holds addresses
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
        base, best_isa, has_threads = self._read_line().split()
        self._base = int(base, 16)
        self.symbols = SimpleNamespace(
            nybble_best_isa=lambda: best_isa, nybble_has_threads=lambda: int(has_threads)
        )

    def _read_line(self):
        if not (line := self._runner.stdout.readline()):
            raise RuntimeError(f"{self._runner.args} ended with status {self._runner.wait()}")
        return line.strip()

    def call(self, name, *args):
        memory = _Memory(self._base, _in_progress.sizes)
        pairs = zip(_FUNCTIONS[name].args, (torch.get_num_threads(), *args), strict=True)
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
