"""Finding a call's launch plan quickly, or finding that it has to go through torch."""

from collections.abc import Sequence
from typing import Any

from nonlin.formula import Formula
from nonlin.kernels.launcher import Plan, plan_for
from nonlin.ops.guard import fingerprint, uses_kernel

_REMEMBERED = 3


def kernel_for(formula: Formula, values: Sequence[Any], in_place: bool = False) -> Plan | None:
    """The plan for these values, or None if no kernel may run.

    Most calls are like one of the last few, and recognising that is quicker than asking.
    """
    if not uses_kernel():
        return None
    tensors = values
    kinds: object = in_place
    if len(values) > 1 and float in map(type, values):
        tensors, kinds = [v for v in values if type(v) is not float], (in_place, *map(type, values))
    for tensor in tensors:
        # A fingerprint aborts on a nested tensor. What is no tensor at all gives no False here.
        if getattr(tensor, "is_nested", None) is not False:
            return None
    recent = formula.plans.get(kinds, ())
    for matches, plan in recent:
        if matches(*tensors):
            for tensor in tensors:
                if not tensor.untyped_storage().data_ptr():
                    return None
            return plan
    if not uses_kernel(*values):
        return None
    plan = plan_for(formula, values, values[:1] if in_place else ())
    formula.plans[kinds] = ((fingerprint(tensors), plan), *recent[: _REMEMBERED - 1])
    return plan
