"""Weights in groups as the C interface takes them."""

from typing import Any

from nybble.backends.native.declarations import enum, struct
from nybble.formats.groups import Groups


def layout_of(groups: Groups) -> dict[str, int]:
    """Return the fields of `NybbleGroups`."""

    def type_of(dtype: object) -> int:
        name = str(dtype).removeprefix("torch.")
        return enum("NybbleScaleType", "NYBBLE_SCALE_")[name]

    numbers = "rows", "columns", "group_size", "bits", "is_float", "is_trellis", "zero_point"
    offset_dtype = getattr(groups.offsets, "dtype", "float32")
    types = {"scale_type": type_of(groups.scale_dtype), "offset_type": type_of(offset_dtype)}
    return {name: getattr(groups, name) for name in numbers} | types


def tensors_of(groups: Groups) -> dict[str, Any]:
    """Return the fields of `NybbleGroupTensors`, in their order."""
    return {name: getattr(groups, name) for name in Groups.TENSORS if name != "order"}


def groups_arguments(groups: Groups) -> tuple[object, ...]:
    return struct("NybbleGroups", **layout_of(groups)), *tensors_of(groups).values()
