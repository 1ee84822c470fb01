"""The optimizer behind every class: it turns groups into work for the engine."""

import inspect
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from nybble.formats.state.rules import Rule, rule_named
from nybble.formats.state.settings import check_switch
from nybble.optim.base import Group, MockArgs, Optimizer8bit
from nybble.optim.checkpoints import saved_state
from nybble.optim.engine import compiling
from nybble.optim.engine.backward import BackwardSteps
from nybble.optim.engine.job import Members, Recipe, Scaling
from nybble.optim.engine.options import MODES, by_name, sorted_options
from nybble.optim.engine.overrides import Config
from nybble.optim.engine.sharding import sharding_of
from nybble.optim.engine.state import State
from nybble.optim.engine.stepping import Stepper, indices_by_key
from nybble.variants import derive_constructor


class RuleOptimizer(Optimizer8bit):
    """Runs the rule `optimizer_name` on all parameters, in as few launches as they allow."""

    step_in_backward = False
    _PICKLED: tuple[str, ...] = ("args", *MODES, "optimizer_name", "_last_betas", "_unless_in_args")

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
        modes = [options.pop(name, False) for name in MODES]
        is_paged, self.capturable, self.step_in_backward = modes
        for name, value in zip(MODES, modes, strict=True):
            check_switch(name, value)
        if self.capturable and is_paged:
            raise ValueError("capturable=True cannot go with paging, which moves the state")
        if self.step_in_backward and self._has_own_step:
            raise ValueError(f"step_in_backward=True would bypass {type(self).__name__}.step")
        shared, for_groups = sorted_options(type(self).__name__, self._rule, options)
        self._unless_in_args = shared
        self.args = MockArgs(shared) if args is None else args
        super().__init__(params, defaults | for_groups, shared["optim_bits"], is_paged)

    @property
    def _rule(self) -> Rule:
        return rule_named(self.optimizer_name)

    def _rule_of(self, group: Mapping[str, Any]) -> Rule:
        return self._rule

    @property
    def _has_own_step(self) -> bool:
        return inspect.unwrap(type(self).step) is not inspect.unwrap(Optimizer8bit.step)

    @property
    def _is_customized(self) -> bool:
        return any(
            getattr(type(self), name) is not getattr(RuleOptimizer, name)
            for name in ("init_state", "update_step", "get_config")
        )

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Then `GradScaler` sets `grad_scale` and `found_inf`, and leaves the rest to the step."""
        return self.capturable and not (self._has_own_step or self._is_customized)

    def _start(self) -> None:
        super()._start()
        self._stepper = Stepper(self._allocator)
        self._backward = BackwardSteps(self._update_some) if self.step_in_backward else None
        self._handle = compiling.register(self._update_given)

    def _watch_groups(self) -> None:
        """Note what the hooks and a compiled step need to know of the parameters."""
        if self._backward is not None:
            self._backward.watch(self.param_groups)
        params = list(self._params()) if self.capturable else []
        self._is_one_op = (
            len(set(map(id, params))) == len(params) > 0
            and not (self.step_in_backward or self._is_customized)
            and not any(map(sharding_of, params))
        )

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._translate(param_group)
        super().add_param_group(param_group)
        try:
            rule = self._rule_of(group := self.refreshed_groups()[-1])
            rule.check_new_group(rule.settings(self._config(group, {})))
        except ValueError:
            self.param_groups.pop()
            self._last_betas.pop(len(self.param_groups), None)
            raise
        self._watch_groups()

    def _translate(self, group: Group) -> None:
        for key in (*MODES, "differentiable"):
            if group.get(key) and not getattr(self, key, False):
                raise ValueError(f"a parameter group cannot set {key}")
        if "adam_w_mode" in group:
            group["decoupled_weight_decay"] = group.pop("adam_w_mode")
        if names := self._rule_of(group).beta_names:
            group |= by_name(group.pop("betas", None), names) | group

    def refreshed_groups(self) -> list[Group]:
        """Return the groups, with `betas` and PyTorch's names for them in agreement.

        Schedulers and users write to either, so whichever has changed wins.
        """
        for index, group in enumerate(self.param_groups):
            if names := self._rule_of(group).beta_names:
                if group.get("betas") != self._last_betas.get(index):
                    group.update(by_name(group.get("betas"), names))
                group["betas"] = self._last_betas[index] = tuple(group[name] for name in names)
        return self.param_groups

    def get_config(self, gindex: int, pindex: int, group: Group) -> Config:
        self.refreshed_groups()
        return super().get_config(gindex, pindex, group)

    def _config(self, group: Group, override: Config) -> Config:
        shared = self._unless_in_args.items()
        config = {key: getattr(self.args, key, value) for key, value in shared} | group | override
        if names := self._rule_of(group).beta_names:
            config |= by_name(override.get("betas"), names)
            config["betas"] = tuple(config[name] for name in names)
        del config["params"]
        return config

    def _recipe(self, config: Config) -> Recipe:
        rule, lr = self._rule_of(config), config["lr"]
        if self.capturable and isinstance(lr, Tensor) and lr.numel() == 1:
            return Recipe(rule, rule.settings(config | {"lr": 0.0}), lr)
        return Recipe(rule, rule.settings(config))

    @property
    def _scaling(self) -> Scaling | None:
        if not self.capturable:
            return None
        return Scaling(getattr(self, "grad_scale", None), getattr(self, "found_inf", None))

    def init_state(self, group: Group, p: Tensor, gindex: int, pindex: int) -> None:
        rule, settings, _ = self._recipe(self.get_config(gindex, pindex, group))
        self._allocator.complete(self.state[p], p, rule, settings)

    def update_step(self, group: Group, p: Tensor, gindex: int, pindex: int) -> None:
        if p.grad is None:
            raise ValueError(f"the parameter of shape {tuple(p.shape)} has no gradient")
        members = Members([Members.place_of(gindex, pindex)], [p], [p.grad], [self.state[p]])
        work = {self._recipe(self.get_config(gindex, pindex, group)): members}
        Stepper(self._allocator).take_step(work, self._scaling)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._backward is not None:
            self._backward.end_step()
        super().zero_grad(set_to_none)

    def _update_all(self) -> None:
        if self._backward is not None:
            if getattr(self, "grad_scale", None) is not None:
                raise RuntimeError("step_in_backward=True cannot go with a gradient scaler")
            self._backward.end_step()
            self._watch_groups()  # a wrapper may have replaced the parameters
        if self._is_customized or (by_group := self._members()) is None:
            super()._update_all()
        else:
            self._stepper.take_step(self._work(by_group), self._scaling)

    def _update_some(self, places: list[tuple[int, int]]) -> None:
        self._prepare()
        if self._is_customized:
            self._update_singly(places)
            return
        grads = [self.param_groups[gindex]["params"][pindex].grad for gindex, pindex in places]
        work = self._work(self._members_at(places, grads))
        Stepper(self._allocator).take_step(work, self._scaling)

    def _join_graph(self) -> bool:
        if self._is_one_op:
            compiling.add_step(self._handle, self.param_groups, self._scaling or Scaling())
        return self._is_one_op

    def _update_given(self, given: compiling.Operands) -> None:
        """A compiled step gets its tensors from the graph, which may work on copies."""
        self._prepare()
        work = self._work(self._members_at(given.places, given.grads), given.rates)
        copies = dict(
            zip(itertools.starmap(Members.place_of, given.places), given.params, strict=True)
        )
        for members in work.values():
            members.params[:] = map(copies.__getitem__, members.places)
        self._stepper.take_step(work, given.scaling)

    def _members_at(self, places: list[tuple[int, int]], grads: list[Any]) -> list[Members]:
        by_group = [Members([], [], [], []) for _ in self.param_groups]
        for (gindex, pindex), grad in zip(places, grads, strict=True):
            param, place = (
                self.param_groups[gindex]["params"][pindex],
                Members.place_of(gindex, pindex),
            )
            by_group[gindex].extend(Members([place], [param], [grad], [self.state[param]]))
        return by_group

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

    def _work(self, by_group: list[Members], rates: Sequence[Tensor] = ()) -> dict[Recipe, Members]:
        """`rates` replace the groups' learning rates."""
        overrides = self.mng.overrides_for(self.param_groups)
        work: dict[Recipe, Members] = {}
        groups = self.refreshed_groups()
        if rates:
            groups = [group | {"lr": rate} for group, rate in zip(groups, rates, strict=True)]
        for group, members in zip(groups, by_group, strict=True):
            keys = [0] * len(members.params)
            if overrides:
                keys = [key if key in overrides else 0 for key in map(id, members.params)]
            for key, indices in indices_by_key(keys).items():
                recipe = self._recipe(self._config(group, overrides.get(key, {})))
                work.setdefault(recipe, Members([], [], [], [])).extend(members.chosen(indices))
        return work

    def state_dict(self) -> dict[str, Any]:
        self.refreshed_groups()
        return super().state_dict()

    def _exported(self, state: State, param: Tensor, group: Group) -> State:
        return saved_state.exported(state, param, self._rule_of(group))

    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        rates = [group["lr"] for group in self.param_groups]
        super().load_state_dict(state_dict, move_to_device)
        if self.capturable:
            saved_state.keep_rate_tensors(rates, self.param_groups)

    def _merged(self, own: Group, saved: Group) -> Group:
        saved_state.check_group(saved)
        group = super()._merged(own, saved)
        if names := self._rule_of(own).beta_names:
            group |= by_name(saved.get("betas"), names) | saved
            group["betas"] = tuple(group[name] for name in names)
        self._rule_of(own).settings(self._config(group, {}))
        return group

    def _imported(self, state: State, param: Tensor, config: Config) -> State:
        rule, settings, _ = self._recipe(config)
        # A step of its own may update something else, as GaLore's does a low-rank projection.
        if self._has_own_step:
            param = saved_state.shaped_like_state(param, state, rule)
        return saved_state.adopted(state, param, rule, settings, self._allocator)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_last_betas" not in state:  # loaded, and so in agreement
            self._last_betas = {}
            self.refreshed_groups()
        self._watch_groups()


def _with_gradients(gindex: int, params: list[Tensor]) -> Members:
    first, grads = Members.place_of(gindex, 0), [param.grad for param in params]
    columns = range(first, first + len(params)), params, grads
    is_given = [grad is not None for grad in grads]
    chosen = columns if all(is_given) else (itertools.compress(item, is_given) for item in columns)
    return Members._make([*map(list, chosen), []])
