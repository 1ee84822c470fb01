"""Putting a model back as it was."""

import copy

from torch import nn


class Snapshot:
    """Undoes the replacing of modules, attributes and tensors' `data`, but no write to a tensor.

    The old floats wait in the host's memory, so that an accelerator needs no more room.
    """

    def __init__(self, model: nn.Module) -> None:
        configs = [x.config for x in model.modules() if hasattr(vars(x).get("config"), "to_dict")]
        self._objects = [(x, type(x), dict(vars(x))) for x in (*model.modules(), *configs)]
        self._containers = [
            (value, copy.copy(value))
            for _, _, attributes in self._objects
            for value in attributes.values()
            if isinstance(value, dict | list | set)
        ]
        self._floats = [
            (parameter, parameter.device, parameter.data.cpu(), parameter.requires_grad)
            for parameter in model.parameters()
            if type(parameter) is nn.Parameter and parameter.is_floating_point()
        ]

    def restore(self) -> None:
        for item, cls, attributes in self._objects:
            item.__class__ = cls
            vars(item).clear()
            vars(item).update(attributes)
        for container, contents in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for parameter, device, values, requires_grad in self._floats:
            parameter.data = values.to(device)
            parameter.requires_grad_(requires_grad)
