"""Settings for single parameters, which hold in whichever optimizer gets them."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from nybble.formats.state.settings import Settings
from nybble.singleton import Singleton

Config = dict[str, Any]

# `is_sparse` stands in bitsandbytes' own example, and has never had an effect.
_KEYS = {*Settings._fields, "momentum", "dampening", "is_sparse"}


def _checked(config: Mapping[str, Any]) -> Config:
    if unknown := [key for key in config if key not in _KEYS]:
        raise ValueError(f"{unknown[0]!r} is no setting; choose from {', '.join(sorted(_KEYS))}")
    return dict(config)


class GlobalOptimManager(Singleton):
    """Overrides settings such as `optim_bits` or `lr`. It keeps no parameter or module alive."""

    def __init__(self) -> None:
        self.initialize()

    def initialize(self) -> None:
        """Forget every override."""
        self.pid2config: dict[int, Config] = {}
        self.index2config: dict[tuple[int, int], Config] = {}
        self._places: dict[int, tuple[int, int]] = {}
        self._shapes: list[list[torch.Size]] = []
        self._modules: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, Config]]
        self._modules = weakref.WeakKeyDictionary()

    @property
    def uses_config_override(self) -> bool:
        return bool(self.pid2config or self.index2config or self._modules)

    def register_parameters(self, params: Iterable[Any]) -> None:
        """Note the parameters' order, in case moving the model replaces them with new ones.

        The next optimizer over exactly these shapes then finds the overrides by position.
        """
        items = list(params)
        groups = items if items and isinstance(items[0], dict) else [{"params": items}]
        lists = [
            [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
            for group in groups
        ]
        self._shapes = [[param.shape for param in group] for group in lists]
        self._places, self.index2config = {}, {}
        for gindex, group in enumerate(lists):
            for pindex, param in enumerate(group):
                self._places[id(param)] = gindex, pindex
                weakref.finalize(param, self._places.pop, id(param), None)
                if id(param) in self.pid2config:
                    self.index2config[gindex, pindex] = self.pid2config[id(param)]

    def override_config(
        self,
        parameters: Tensor | Iterable[Tensor],
        key: str | None = None,
        value: Any = None,
        key_value_dict: Mapping[str, Any] | None = None,
    ) -> None:
        """Set `key` to `value`, or all of `key_value_dict`, for these parameters."""
        if (key is None) == (key_value_dict is None):
            raise ValueError("give either key and value, or key_value_dict")
        config = _checked({key: value} if key is not None else key_value_dict or {})
        for param in [parameters] if isinstance(parameters, Tensor) else list(parameters):
            if not isinstance(param, Tensor):
                raise TypeError(f"parameters must be tensors, got {type(param).__name__}")
            if id(param) not in self.pid2config:
                weakref.finalize(param, self.pid2config.pop, id(param), None)
            self.pid2config.setdefault(id(param), {}).update(config)
            if id(param) in self._places:
                self.index2config[self._places[id(param)]] = self.pid2config[id(param)]

    def register_module_override(
        self, module: torch.nn.Module, param_name: str, config: Mapping[str, Any]
    ) -> None:
        """Apply `config` to whatever parameter `module` holds under that name at each step."""
        if not isinstance(getattr(module, param_name, None), Tensor):
            raise ValueError(f"{type(module).__name__} has no parameter {param_name!r}")
        checked = _checked(config)
        self._modules.setdefault(module, {}).setdefault(param_name, {}).update(checked)

    def overrides_for(self, groups: list[dict[str, Any]]) -> dict[int, Config]:
        """Return the overrides by the `id` of their parameter."""
        if self.index2config:
            self._hand_over(groups)
        found: dict[int, Config] = {}
        for module, configs in list(self._modules.items()):
            for name, config in configs.items():
                key = id(getattr(module, name, None))
                found[key] = found.get(key, {}) | config
        for key, config in list(self.pid2config.items()):
            found[key] = found.get(key, {}) | config
        return found

    def _hand_over(self, groups: list[dict[str, Any]]) -> None:
        if self._shapes != [[param.shape for param in group["params"]] for group in groups]:
            return
        by_place, living = self.index2config, set(self._places.values())
        self.index2config = {}
        self._places.clear()
        for (gindex, pindex), config in by_place.items():
            if (gindex, pindex) not in living:
                param = groups[gindex]["params"][pindex]
                self.override_config(
                    param, key_value_dict=config | self.pid2config.get(id(param), {})
                )
