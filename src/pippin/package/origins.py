"""Where each op came from, kept in the package so that messages can point at the user's code."""

from collections import defaultdict

import pydantic

from pippin.errors import PippinError
from pippin.package.program import Model, Operation, Origin, Variable

ATTACHMENT = "origins.json"


class _Place(pydantic.BaseModel):
    module: str
    source: str
    ops: list[str]


_PLACES_BY_FUNCTION = pydantic.TypeAdapter(dict[str, list[_Place]])


def attach(model: Model) -> None:
    """Store the ops' modules and source lines as an attachment. Call it once names are final."""
    stored = {}
    for name, function in model.programs().items():
        keys = defaultdict(list)
        for op in function.block.walk():
            if op.origin.module or op.origin.source:
                keys[op.origin.module, op.origin.source].append(_key(op))
        stored[name] = [
            _Place(module=module, source=source, ops=ops) for (module, source), ops in keys.items()
        ]
    model.attachments[ATTACHMENT] = _PLACES_BY_FUNCTION.dump_json(stored)


def restore(model: Model) -> None:
    """Give the ops of a model that was read the origins that `attach` stored, if any."""
    try:
        stored = _PLACES_BY_FUNCTION.validate_json(model.attachments.get(ATTACHMENT, b"{}"))
    except pydantic.ValidationError:
        raise PippinError(f"{ATTACHMENT} in this package is damaged. Convert again.") from None
    for name, function in model.programs().items():
        origins = {}
        for place in stored.get(name, []):
            origins.update(dict.fromkeys(place.ops, Origin(place.module, place.source)))
        for op in function.block.walk():
            op.origin = origins.get(_key(op), op.origin)


def with_ancestors(module: str) -> list[str]:
    """The paths from the root's, which is "", down to a module's own."""
    parts = module.split(".") if module else []
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


def _key(op: Operation) -> str:
    if op.outputs:
        return op.name
    # A state write has no output, so its operands name it.
    return " ".join(sorted(each.name for each in op.operands() if isinstance(each, Variable)))
