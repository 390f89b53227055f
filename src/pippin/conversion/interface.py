"""Renames a capture's inputs and outputs, and drops the outputs that an app does not want."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pippin.capture.program import Capture
from pippin.errors import PippinError
from pippin.package.names import legal
from pippin.package.signature import Branch, Fixed, Leaf, Tree
from pippin.runtime.features import closest


def edit_interfaces(captures: Sequence[Capture], inputs: Any, outputs: Any) -> dict[str, str]:
    """Changes the captures, and gives the new name of each feature that is kept.

    An entry point that has none of the `outputs` keeps all its own.
    """
    taken = _renames("inputs", inputs, [name for each in captures for name in each.inputs])
    given = _renames("outputs", outputs, [name for each in captures for name in each.outputs])
    for capture in captures:
        kept = {old: new for old, new in given.items() if old in capture.outputs}
        kept = kept or {name: name for name in capture.outputs}
        renamed = {name: taken.get(name, name) for name in capture.inputs}
        names = Counter([*renamed.values(), *kept.values(), *(x.name for x in capture.states)])
        if twice := [name for name, count in names.items() if count > 1]:
            raise PippinError(f"Two of the inputs, outputs and states would be named {twice[0]!r}.")
        capture.inputs = {renamed[old]: node for old, node in capture.inputs.items()}
        capture.outputs = {new: capture.outputs[old] for old, new in kept.items()}
        signature = capture.signature
        signature.arguments = {
            k: _renamed(tree, renamed) for k, tree in signature.arguments.items()
        }
        signature.result = _renamed(signature.result, kept)
    return taken | given


def _renames(option: str, given: Any, known: Collection[str]) -> dict[str, str]:
    if given is None:
        return {}
    if option == "outputs" and isinstance(given, str | list | tuple):
        given = {name: name for name in ([given] if isinstance(given, str) else given)}
    if not isinstance(given, Mapping) or (option == "outputs" and not given):
        raise PippinError(f"{option} must map some of {list(known)} to their new names.")
    for old, new in given.items():
        if old not in known:
            raise PippinError(
                f"The model's {option} are {list(known)}, and not {old!r}.{closest(old, known)}"
            )
        if not isinstance(new, str) or legal(new) != new:
            raise PippinError(f"Core ML cannot name a feature {new!r}. Use {legal(str(new))!r}.")
    return dict(given)


def _renamed(tree: Tree, names: Mapping[str, str]) -> Tree:
    if isinstance(tree, Branch):
        return tree.model_copy(update={"children": [_renamed(x, names) for x in tree.children]})
    if not isinstance(tree, Leaf):
        return tree
    if tree.feature not in names:
        return Fixed(value=None, is_dropped=True)
    return tree.model_copy(update={"feature": names[tree.feature]})
