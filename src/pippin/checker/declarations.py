"""What Apple declares of each op, read from coremltools' registry."""

from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

from pippin.package.types import DType, Target

_MIL_NAMES = {dtype.value: dtype for dtype in DType} | {"str": DType.STRING}


@dataclass(frozen=True)
class Parameter:
    required: bool = True
    default: Any = None
    """What coremltools writes when the caller gives nothing; None if it writes nothing."""
    constant: bool = False
    dtypes: frozenset[DType] | None = None
    """None unless it takes exactly one tensor."""
    group: str | None = None
    """Parameters of one group have one dtype."""


Declaration = dict[str, Parameter]

# A package has this op, while the registry has only the Python op that is saved as it.
_WRITE_STATE = {"input": Parameter(), "data": Parameter()}


def first_target(op_type: str) -> Target | None:
    """The first target that has an op; None if none has."""
    return next((target for target in Target if declaration(op_type, target) is not None), None)


@cache
def declaration(op_type: str, target: Target) -> Declaration | None:
    """An op's parameters; None if this target lacks the op."""
    from pippin.package.inference import mil  # Commands that need no op do not wait for it.

    if op_type == "write_state":
        return _WRITE_STATE if target >= Target.IOS18 else None
    versions = mil.ops.registry.SSAOpRegistry.core_ops.get(op_type, {})
    available = [version for version in versions if version <= target]
    if not available:
        return None
    op_class = versions[max(available)]
    defaults = _defaults(op_class, mil)
    parameters = {}
    for name, declared in op_class.input_spec.input_types.items():
        if isinstance(declared, mil.input_type.InternalInputType):
            continue
        dtypes, group = None, None
        if isinstance(declared, mil.input_type.TensorInputType):
            group = declared.type_domain_id
            domain = map(
                mil.types.builtin_to_string, op_class.type_domains.get(group, declared.type_domain)
            )
            dtypes = frozenset(_MIL_NAMES[each] for each in domain if each in _MIL_NAMES)
        required = not declared.optional
        parameters[name] = Parameter(required, defaults.get(name), declared.const, dtypes, group)
    return parameters


def _defaults(op_class: Any, mil: Any) -> dict[str, Any]:
    """Defaults are computed from an op's operands, so ask an op made of stand-ins."""
    op = object.__new__(op_class)
    operand = SimpleNamespace(rank=3, shape=(1, 1, 1), dtype=mil.types.fp32, val=True)
    vars(op).update(dict.fromkeys(op_class.input_spec.input_types, operand))
    return dict(op.default_inputs().items())
