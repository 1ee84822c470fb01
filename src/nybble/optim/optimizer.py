"""The engine behind every optimizer class, under the names that bitsandbytes gives its bases."""

import inspect
import itertools
import operator
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from nybble.formats.state.rules import RULES, AdEMAMix, Rule, rule_named
from nybble.formats.state.settings import Settings
from nybble.optim.base import Group, MockArgs, Optimizer8bit
from nybble.optim.checkpoints import saved_state
from nybble.optim.checkpoints.torch_state import to_torch
from nybble.optim.engine.options import sorted_options
from nybble.optim.engine.overrides import Config, GlobalOptimManager
from nybble.optim.engine.state import State
from nybble.optim.engine.stepping import Members, Stepper, indices_by_key
from nybble.variants import derive_constructor

__all__ = [
    "GlobalOptimManager",
    "MockArgs",
    "Optimizer1State",
    "Optimizer2State",
    "Optimizer8bit",
    "RuleOptimizer",
]
# AdEMAMix's settings. As in bitsandbytes, Adam's and LAMB's groups hold them too.
_UNMIXED = {"alpha": 0.0, "t_alpha": None, "t_beta3": None}


class RuleOptimizer(Optimizer8bit):
    """Runs the rule `optimizer_name` on all parameters, in as few launches as they allow."""

    _PICKLED = (*Optimizer8bit._PICKLED, "optimizer_name", "_last_betas", "_unless_in_args")

    def __init_subclass__(
        cls, bits: int = 0, paged: bool = False, defaults: Group | None = None, **others: Any
    ) -> None:
        """A variant settles `optim_bits` or `is_paged`, or has other `defaults` than its base."""
        super().__init_subclass__(**others)
        settled = ({"optim_bits": bits} if bits else {}) | ({"is_paged": True} if paged else {})
        if settled or defaults:
            derive_constructor(cls, defaults or {}, settled)

    def __init__(
        self,
        optimizer_name: str,
        params: ParamsT,
        defaults: Group,
        args: Any,
        options: dict[str, Any],
    ) -> None:
        """`defaults` are those of the rule, and `options` the other arguments by name."""
        self.optimizer_name = optimizer_name
        self._last_betas: dict[int, tuple[Any, ...]] = {}
        is_paged = options.pop("is_paged", False)
        shared, for_groups = sorted_options(type(self).__name__, self._rule, options)
        self._unless_in_args = shared
        self.args = MockArgs(shared) if args is None else args
        super().__init__(params, defaults | for_groups, shared["optim_bits"], is_paged)

    @property
    def _rule(self) -> Rule:
        return rule_named(self.optimizer_name)

    def _start(self) -> None:
        super()._start()
        self._stepper = Stepper(self._allocator)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._translate(param_group)
        super().add_param_group(param_group)
        try:
            settings = self._rule.settings(self._config(self.refreshed_groups()[-1], {}))
            if settings.nesterov and (settings.betas[0] == 0 or settings.betas[1] != 0):
                raise ValueError("nesterov needs a momentum, and no dampening")
        except ValueError:
            self.param_groups.pop()
            self._last_betas.pop(len(self.param_groups), None)
            raise

    def _translate(self, group: Group) -> None:
        for key in ("is_paged", "capturable", "differentiable"):
            if bool(group.get(key)) not in (False, key == "is_paged" and self.is_paged):
                raise ValueError(f"a parameter group cannot set {key}")
        if "adam_w_mode" in group:
            group["decoupled_weight_decay"] = group.pop("adam_w_mode")
        if names := self._rule.beta_names:
            group |= _by_name(group.pop("betas", None), names) | group

    def refreshed_groups(self) -> list[Group]:
        """Return the groups, with `betas` and PyTorch's names for them in agreement.

        Schedulers and users write to either, so whichever has changed wins.
        """
        if names := self._rule.beta_names:
            for index, group in enumerate(self.param_groups):
                if group.get("betas") != self._last_betas.get(index):
                    group.update(_by_name(group.get("betas"), names))
                group["betas"] = self._last_betas[index] = tuple(group[name] for name in names)
        return self.param_groups

    def get_config(self, gindex: int, pindex: int, group: Group) -> Config:
        self.refreshed_groups()
        return super().get_config(gindex, pindex, group)

    def _config(self, group: Group, override: Config) -> Config:
        shared = self._unless_in_args.items()
        config = {key: getattr(self.args, key, value) for key, value in shared} | group | override
        if names := self._rule.beta_names:
            config |= _by_name(override.get("betas"), names)
            config["betas"] = tuple(config[name] for name in names)
        del config["params"]
        return config

    def _settings(self, gindex: int, pindex: int, group: Group) -> Settings:
        return self._rule.settings(self.get_config(gindex, pindex, group))

    def init_state(self, group: Group, p: Tensor, gindex: int, pindex: int) -> None:
        settings = self._settings(gindex, pindex, group)
        self._allocator.complete(self.state[p], p, self._rule, settings)

    def update_step(self, group: Group, p: Tensor, gindex: int, pindex: int) -> None:
        if p.grad is None:
            raise ValueError(f"the parameter of shape {tuple(p.shape)} has no gradient")
        members = Members([Members.place_of(gindex, pindex)], [p], [p.grad], [self.state[p]])
        work = {self._settings(gindex, pindex, group): members}
        Stepper(self._allocator).take_step(self._rule, work)

    def _update_all(self) -> None:
        is_customized = any(
            getattr(type(self), name) is not getattr(RuleOptimizer, name)
            for name in ("init_state", "update_step", "get_config")
        )
        if is_customized or (by_group := self._members()) is None:
            super()._update_all()
        else:
            self._stepper.take_step(self._rule, self._work(by_group))

    def _members(self) -> list[Members] | None:
        """Return each group's parameters that have gradients, or None if one is listed twice.

        PyTorch steps such a parameter twice; in one launch the two steps would race.
        """
        by_group = [
            _with_gradients(gindex, group["params"])
            for gindex, group in enumerate(self.param_groups)
        ]
        params = list(itertools.chain.from_iterable(members.params for members in by_group))
        # Hashing tensors is slow, and as a rule these are the state's keys, in its order.
        if len(params) <= len(self.state) and all(map(operator.is_, params, self.state)):
            states = iter(self.state.values())
        elif len(set(map(id, params))) == len(params):
            states = map(self.state.__getitem__, params)
        else:
            return None
        for members in by_group:
            members.states.extend(itertools.islice(states, len(members.params)))
        return by_group

    def _work(self, by_group: list[Members]) -> dict[Settings, Members]:
        overrides = self.mng.overrides_for(self.param_groups)
        work: dict[Settings, Members] = {}
        for group, members in zip(self.refreshed_groups(), by_group, strict=True):
            keys = [0] * len(members.params)
            if overrides:
                keys = [key if key in overrides else 0 for key in map(id, members.params)]
            for key, indices in indices_by_key(keys).items():
                config = self._config(group, overrides.get(key, {}))
                settings = self._rule.settings(config)
                work.setdefault(settings, Members([], [], [], [])).extend(members.chosen(indices))
        return work

    def state_dict(self) -> dict[str, Any]:
        self.refreshed_groups()
        return super().state_dict()

    def _exported(self, state: State, param: Tensor) -> State:
        return saved_state.exported(state, param, self._rule)

    def _merged(self, own: Group, saved: Group) -> Group:
        saved_state.check_group(saved)
        group = super()._merged(own, saved)
        if names := self._rule.beta_names:
            group |= _by_name(saved.get("betas"), names) | saved
            group["betas"] = tuple(group[name] for name in names)
        self._rule.settings(self._config(group, {}))
        return group

    def _imported(self, state: State, param: Tensor, config: Config) -> State:
        settings = self._rule.settings(config)
        # A step of its own may update something else, as GaLore's does a low-rank projection.
        if inspect.unwrap(type(self).step) is not inspect.unwrap(Optimizer8bit.step):
            param = saved_state.shaped_like_state(param, state, self._rule)
        return saved_state.adopted(state, param, self._rule, settings, self._allocator)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_last_betas" not in state:  # loaded, and so in agreement
            self._last_betas = {}
            self.refreshed_groups()


def to_torch_state_dict(optimizer: RuleOptimizer) -> dict[str, Any]:
    """Return a `state_dict`, in float32, for `torch.optim.AdamW`, `Adam` or `SGD`."""
    rule = RULES.get(getattr(optimizer, "optimizer_name", ""))  # a wrapper may forward the name
    if rule is None or not rule.torch_keys:
        raise TypeError(f"{type(optimizer).__name__} is not one of nybble's Adam or SGD optimizers")
    optimizer.wait_for_paged_state()
    return to_torch(optimizer.state, optimizer.refreshed_groups(), rule)


def _with_gradients(gindex: int, params: list[Tensor]) -> Members:
    first, grads = Members.place_of(gindex, 0), [param.grad for param in params]
    columns = range(first, first + len(params)), params, grads
    is_given = [grad is not None for grad in grads]
    chosen = columns if all(is_given) else (itertools.compress(item, is_given) for item in columns)
    return Members._make([*map(list, chosen), []])


def _by_name(betas: Any, names: tuple[str, ...]) -> Config:
    if betas is not None and not (isinstance(betas, tuple | list) and len(betas) == len(names)):
        raise ValueError(f"betas must be ({', '.join(names)}), got {betas!r}")
    return dict(zip(names, betas or (), strict=False))


class _CountedStates(RuleOptimizer):
    """bitsandbytes has one base for the rules with one state tensor, and one for those with two."""

    _STATES: int

    def __init__(
        self,
        optimizer_name: str,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, ...] = (0.9, 0.0),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        max_unorm: float = 0.0,
        skip_zeros: bool = False,
        is_paged: bool = False,
        **options: Any,
    ) -> None:
        rule = rule_named(optimizer_name)
        known = [key for key in RULES if min(len(RULES[key].basic_slots), 2) == self._STATES]
        if rule.name not in known:
            base = f"Optimizer{self._STATES}State"
            raise ValueError(f"{base} runs {', '.join(known)}, but not {rule.name}")
        defaults: Group = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        # With `betas` among the defaults, a scheduler would cycle RMSprop's alpha as a momentum.
        defaults |= _by_name(betas, rule.beta_names) if rule.beta_names else {"betas": betas}
        defaults |= {name: options.pop(name) for name in rule.beta_names if name in options}
        if self._STATES == 2 and rule.name != AdEMAMix.name:
            defaults |= (unused := {name: options.pop(name) for name in _UNMIXED})
            if any(unused.values()):
                raise ValueError(f"alpha, t_alpha and t_beta3 are for ademamix, not {rule.name}")
        options |= {"optim_bits": optim_bits, "min_8bit_size": min_8bit_size, "is_paged": is_paged}
        options |= {"max_unorm": max_unorm, "skip_zeros": skip_zeros}
        super().__init__(optimizer_name, params, defaults, args, options)


class Optimizer1State(_CountedStates):
    """Runs "momentum", "lars", "rmsprop", "adagrad" or "lion"."""

    _STATES = 1


class Optimizer2State(_CountedStates, defaults={"betas": (0.9, 0.999), **_UNMIXED}):
    """Runs "adam", "lamb" or "ademamix"."""

    _STATES = 2
