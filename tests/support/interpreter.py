"""Triton's interpreter, without the work that takes most of its time and changes no result."""

import dataclasses

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def speed_up():
    # It repeats each integer operation in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _patch_the_language_once_a_launch()
    _reduce_or_with_numpy()


def _patch_the_language_once_a_launch():
    """It would go through all of `triton.language` at every call of a device function."""
    patch, launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in modules:
            return None
        modules.add(function.__module__)
        return patch(function)

    def launch_afresh(*args, **kwargs):
        modules.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _reduce_or_with_numpy():
    """It would interpret the `or` of each pair of elements."""
    generic = interpreter.ReduceOps.generic_reduce

    def reduce(self, inputs):
        if self.combine_fn is not tl.standard._or_combine:
            return generic(self, inputs)
        (values,) = inputs
        result = np.bitwise_or.reduce(values.handle.data, self.axis, keepdims=self.keep_dims)
        return self.to_tensor(result, values.dtype)

    interpreter.ReduceOps.generic_reduce = reduce
