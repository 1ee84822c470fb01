"""Where a single module holds a `forward` in place of its class's, and whose that is."""

from typing import Any

from torch import nn

# A module that nybble has patched keeps under this name the `forward` that it held, or None.
EARLIER = "_forward_before_nybble"


def forward_slot(module: nn.Module) -> str:
    """accelerate's `forward` only moves the input to the module's device, and calls another."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def patch_of(module: nn.Module) -> Any:
    function = getattr(vars(module).get(forward_slot(module)), "__func__", None)
    patch, owner = getattr(function, "nybble_patch", (None, None))
    return patch if owner is function else None  # `functools.wraps` copies the mark


def has_own_forward(module: nn.Module) -> bool:
    """Whether anyone but nybble has given this very module a `forward`."""
    held = vars(module)
    if "forward" not in held:
        return False
    found = held.get(EARLIER if patch_of(module) else forward_slot(module))
    # Unpickling turns a patch into the method of the class.
    return found is not None and getattr(found, "__func__", None) is not type(module).forward
