"""nybble, standing in for bitsandbytes. See `nybble.compat`."""

from nybble import *  # noqa: F403
from nybble.compat import c_library as _c_library
from nybble.compat import experts as _experts
from nybble.compat import torch_ops as _torch_ops
from nybble.compat.submodules import alias_submodules as _alias_submodules

from . import backends, cextension  # noqa: F401

# The release whose API nybble has; libraries compare it with the least that they need.
__version__ = "0.50.2"

_alias_submodules()
_torch_ops.register()
_experts.watch_loading()
vars(functional).update(lib=_c_library.lib, get_ptr=_c_library.get_ptr)  # noqa: F405
