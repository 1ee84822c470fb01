"""What every optimizer shares: configuration, the step, and saving and loading."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nybble.formats.state.codecs import dynamic_map
from nybble.formats.state.settings import check_switch
from nybble.functional.paging import GlobalPageManager, batch_watchers
from nybble.internals.pytorch import not_compiled
from nybble.optim.checkpoints.saved_state import TENSOR_KEYS, flattened, nested
from nybble.optim.engine.overrides import Config, GlobalOptimManager
from nybble.optim.engine.placement import is_capturing
from nybble.optim.engine.state import MAP_NAMES, Allocator, State

Group = dict[str, Any]


class MockArgs:
    """The entries of a dictionary as attributes."""

    def __init__(self, initial_data: Mapping[str, Any]) -> None:
        vars(self).update(initial_data)


@dataclasses.dataclass
class _Sealed:
    """Keeps PyTorch from casting loaded state to the dtype of its parameter."""

    state: State


class Optimizer8bit(torch.optim.Optimizer):
    """The base of all optimizers.

    Parameters are float32, float16 or bfloat16, of any shape. The state has their shape: uint8 with
    `optim_bits=8` from `min_8bit_size` values on, and otherwise float32. With `optim_bits=4` it is
    uint8 of one dimension, with two values in a byte.

    A subclass defines `init_state` and `update_step`, which are called for each parameter.
    """

    capturable = False
    _PICKLED: tuple[str, ...] = ("args", "is_paged")

    def __init__(
        self, params: ParamsT, defaults: Group, optim_bits: int = 32, is_paged: bool = False
    ) -> None:
        check_switch("is_paged", is_paged)
        self.is_paged = is_paged
        self.args: Any = getattr(self, "args", None) or MockArgs({"optim_bits": optim_bits})
        self._start()
        super().__init__(params, defaults)

    def _start(self) -> None:
        self.initialized = False
        self.mng = GlobalOptimManager.get_instance()
        self.page_mng = GlobalPageManager.get_instance()
        self._allocator = Allocator(self.is_paged)
        self._overrides_of_step: dict[int, Config] | None = None
        self.name2qmap: dict[str, Tensor] = {}
        self.fill_qmap()

    def fill_qmap(self) -> None:
        """Put the signed and the unsigned dynamic map, float32 [256], in `name2qmap`."""
        for signed, name in MAP_NAMES.items():
            self.name2qmap[name] = self._allocator.map_on(dynamic_map(signed), torch.device("cpu"))

    def get_config(self, gindex: int, pindex: int, group: Group) -> Config:
        """Return a parameter's settings: `args`, under its group's, under its overrides."""
        if (overrides := self._overrides_of_step) is None:
            overrides = self.mng.overrides_for(self.param_groups)
        return self._config(group, overrides.get(id(group["params"][pindex]), {}))

    def _config(self, group: Group, override: Config) -> Config:
        config = vars(self.args) | group | override
        del config["params"]
        return config

    def check_overrides(self) -> None:
        """There is nothing to prepare: overrides are looked up at each step."""

    def prefetch_state(self, p: Tensor) -> None:
        """There is nothing to prepare: kernels stream paged state as they go."""

    def get_state_buffer(self, p: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return zeros of `dtype` in the shape of `p`, paged if its state is."""
        return self._allocator.placer.zeros(p, p.shape, dtype)

    def to_gpu(self) -> None:
        """Put each state on its parameter's device; if it is paged, as far as there is room."""
        self._allocator.placer.place_all(self._params(), self.state)

    def page_out(self) -> None:
        """Move paged state to pinned host memory, and keep it there until `page_in`."""
        if not self.is_paged:
            raise ValueError(f"this {type(self).__name__} was not made with is_paged=True")
        self._allocator.placer.stays_out = True
        self.to_gpu()

    def page_in(self) -> None:
        """Undo `page_out`: paged state returns to the GPU, as far as there is room."""
        self._allocator.placer.stays_out = False
        self.to_gpu()

    def wait_for_paged_state(self) -> None:
        """Wait for the steps under way, so that the host may read or change paged state."""
        paged = filter(self._allocator.placer.pages, self._params())
        for device in {param.device for param in paged}:
            torch.accelerator.synchronize(device)

    def _params(self) -> Iterator[Tensor]:
        return itertools.chain.from_iterable(group["params"] for group in self.param_groups)

    def init_state(self, group: Group, p: Tensor, gindex: int, pindex: int) -> None:
        """Fill `self.state[p]`, before the first step of `p`."""
        raise NotImplementedError(f"{type(self).__name__} must define init_state")

    def update_step(self, group: Group, p: Tensor, gindex: int, pindex: int) -> None:
        """Update `p` and its state in place, from `p.grad`."""
        raise NotImplementedError(f"{type(self).__name__} must define update_step")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not (torch.compiler.is_compiling() and self._join_graph()):
            self._step_outside_graph()
        return loss

    def _join_graph(self) -> bool:
        """Add the step to the graph that `torch.compile` is tracing, if that is possible."""
        return False

    @not_compiled
    def _step_outside_graph(self) -> None:
        self._prepare()
        with torch.no_grad():
            self._update_all()

    def _prepare(self) -> None:
        if is_capturing():
            if not self.capturable:
                raise RuntimeError(
                    "a step cannot be captured in a CUDA graph without capturable=True"
                )
            batch_watchers.discard(self._allocator.placer)  # the graph holds the state's addresses
        if not self.initialized:
            self.to_gpu()
            self.initialized = True
            if self.is_paged and all(param.is_cpu for param in self._params()):
                warnings.warn(
                    "paging has no effect on parameters that are on the CPU", stacklevel=1
                )
        self._allocator.placer.follow_demand(self.state)

    def _update_all(self) -> None:
        self._update_singly(
            (gindex, pindex)
            for gindex, group in enumerate(self.param_groups)
            for pindex, param in enumerate(group["params"])
            if param.grad is not None
        )

    def _update_singly(self, places: Iterable[tuple[int, int]]) -> None:
        self._overrides_of_step = self.mng.overrides_for(self.param_groups)
        try:
            for gindex, pindex in places:
                param = (group := self.param_groups[gindex])["params"][pindex]
                if not self.state[param]:
                    self.init_state(group, param, gindex, pindex)
                self.update_step(group, param, gindex, pindex)
        finally:
            self._overrides_of_step = None

    def state_dict(self) -> dict[str, Any]:
        """Return the state in bitsandbytes' form. Its tensors are the optimizer's own."""
        self.wait_for_paged_state()
        with self.register_state_dict_post_hook(lambda _, plain: self._packed(plain), prepend=True):
            return super().state_dict()

    def _packed(self, plain: dict[str, Any]) -> dict[str, Any]:
        states = dict(plain["state"])
        for saved, group in zip(plain["param_groups"], self.param_groups, strict=True):
            for index, param in zip(saved["params"], group["params"], strict=True):
                if index in states:
                    states[index] = self._exported(plain["state"][index], param, group)
        return plain | {"state": states}

    def _exported(self, state: State, param: Tensor, group: Group) -> State:
        return nested(state)

    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        """Load a copy of the state, or raise and change nothing.

        Without `move_to_device`, it stays where it is until the next step.
        """
        self.wait_for_paged_state()
        with self.register_load_state_dict_pre_hook(
            lambda _, saved: self._unpacked(saved, move_to_device)
        ):
            super().load_state_dict(state_dict)

    def _unpacked(self, saved: dict[str, Any], move_to_device: bool) -> dict[str, Any]:
        self._check_layout(saved)
        overrides = self.mng.overrides_for(self.param_groups)
        states, groups = dict(saved["state"]), []
        for own, group in zip(self.param_groups, saved["param_groups"], strict=True):
            groups.append(group := self._merged(own, group))
            for index, param in zip(group["params"], own["params"], strict=True):
                if index not in states:
                    continue
                try:
                    config = self._config(group, overrides.get(id(param), {}))
                    state = self._imported(flattened(saved["state"][index]), param, config)
                except (TypeError, ValueError) as error:
                    subject = f"parameter {index!r}, of shape {tuple(param.shape)}"
                    raise ValueError(f"cannot load the state of {subject}: {error}") from error
                if move_to_device:
                    self._allocator.placer.place_loaded(state, param)
                states[index] = _Sealed(state)
        return saved | {"state": states, "param_groups": groups}

    def _check_layout(self, saved: dict[str, Any]) -> None:
        groups = saved.get("param_groups")
        if not (
            isinstance(saved.get("state"), Mapping)
            and isinstance(groups, list | tuple)
            and all(
                isinstance(item, dict) and isinstance(item.get("params"), list | tuple)
                for item in groups
            )
        ):
            raise ValueError("an optimizer's state_dict needs `state` and `param_groups`")
        theirs, ours = (
            [len(item["params"]) for item in side] for side in (groups, self.param_groups)
        )
        if theirs != ours:
            raise ValueError(f"the saved groups hold {theirs} parameters, but these hold {ours}")

    def _merged(self, own: Group, saved: Group) -> Group:
        """Settings that the checkpoint does not know keep their values."""
        return {key: own[key] for key in self.defaults if key in own} | saved

    def _imported(self, state: State, param: Tensor, config: Config) -> State:
        return {key: item.clone() if key in TENSOR_KEYS else item for key, item in state.items()}

    def __getstate__(self) -> dict[str, Any]:
        self.wait_for_paged_state()
        return super().__getstate__() | {name: getattr(self, name) for name in self._PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for param, value in self.state.items():
            if isinstance(value, _Sealed):
                self.state[param] = value.state
        if not hasattr(self, "mng"):
            self._start()
        self.initialized = False
