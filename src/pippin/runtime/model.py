"""A loaded package, the same on every backend."""

import copy
import threading
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from pippin.errors import PippinError
from pippin.package.interface import Feature, Interface
from pippin.package.labels import TokenLabels
from pippin.package.program import Model
from pippin.package.signature import Leaf, Signatures, leaves
from pippin.runtime import calling, debugging, features
from pippin.runtime.engine import Engine
from pippin.runtime.graph import Observer
from pippin.runtime.state import State

VARIANT_MARK = "__"


def entry_of(function: str) -> str:
    """The entry point of which a function is a size variant, or else its own name."""
    return function.partition(VARIANT_MARK)[0] or function


def _feature_names(interface: Interface) -> list[set[str]]:
    """Size variants agree on these. Other people's functions may only be named like variants."""
    return [{each.name for each in role} for role in (interface.inputs, interface.outputs)]


class LoadedModel:
    """One entry point of a package. It may be used from several threads at once."""

    def __init__(self, package: Model, engine: Engine, function: str | None) -> None:
        self.package = package
        self._engine = engine
        self._signatures = Signatures.read(package) or Signatures(functions={})
        self._thread = threading.local()
        self._choose(function)

    @property
    def backend(self) -> str:
        return self._engine.name

    @property
    def interface(self) -> Interface:
        """The inputs, outputs and states; with size variants, those of the first."""
        return self.package.functions[self.functions[0]].interface

    @property
    def user_defined_metadata(self) -> dict[str, str]:
        return self.package.user_metadata

    @property
    def token_labels(self) -> list[str] | None:
        """For a token classifier, the label of each place on the last axis of its logits."""
        about = TokenLabels.read(self.package)
        return about.labels if about else None

    def entry(self, name: str) -> "LoadedModel":
        """Another entry point or function of the package, sharing the weights and kept state."""
        other = copy.copy(self)
        other._choose(name)
        return other

    def variants_of(self, argument: str) -> list[Feature]:
        """The input that carries one of the source's arguments, in each size variant."""
        tree = self._signature.arguments.get(argument) if self._signature else None
        name = tree.feature if isinstance(tree, Leaf) else argument
        inputs = (self.package.functions[each].interface.inputs for each in self.functions)
        return [feature for each in inputs for feature in each if feature.name == name]

    def make_state(self) -> State:
        """A new state, all zero. Every function that declares the same states can use it."""
        interfaces = [function.interface for function in self.package.functions.values()]
        declared = {each.name: each for one in [*interfaces, self.interface] for each in one.states}
        return self._engine.make_state(self.functions[0], declared)

    @property
    def state(self) -> State:
        """The state that calling the model keeps, for this thread."""
        if getattr(self._thread, "state", None) is None:
            self._thread.state = self.make_state()
        return self._thread.state

    def reset_state(self) -> None:
        """Forgets what earlier calls in this thread left in the state."""
        self._thread.state = None

    def predict(self, data: Any, state: State | None = None) -> Any:
        """Like coremltools' `MLModel.predict`: a dict of inputs, or a list of such dicts."""
        if isinstance(data, list) and all(isinstance(item, Mapping) for item in data):
            return [self.predict(item, state) for item in data]
        outputs = self.run(data, state)
        kinds = {feature.name: feature for feature in self.interface.outputs}
        return {name: features.to_output(value, kinds[name]) for name, value in outputs.items()}

    def run(
        self,
        inputs: Mapping[str, Any],
        state: State | None = None,
        observer: Observer | None = None,
        watch: Collection[str] | None = None,
    ) -> dict[str, Any]:
        """Like `predict`, but gives tensors of the types that the package declares.

        `observer(operation, values)` is called after each op, or only after those with a result
        named in `watch`. It must not change the values, and must copy any that it keeps.
        """
        tensors = features.to_tensors(inputs, self.interface.inputs)
        function = self.function_for(tensors)
        states = self.package.functions[function].interface.states
        if states and not isinstance(state, State):
            raise PippinError(
                f"The package keeps state ({features.describe(states)}), and was given"
                f" {'none' if state is None else f'a {type(state).__name__}'}."
                " Pass state=model.make_state()."
            )
        if observer is not None and watch is not None:
            observer = debugging.only(watch, observer)
        return self._engine.run(function, tensors, state, observer)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Like the source module. With no signature, arguments are the inputs in order."""
        return self.result(self.run(self.inputs(*args, **kwargs), self._kept_state()))

    def inputs(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The arguments of a call, as the dict that `predict` and `run` take."""
        if self._signature is not None:
            return calling.flatten(self._signature, args, kwargs)
        return calling.bind([feature.name for feature in self.interface.inputs], args, kwargs)

    def result(self, outputs: Mapping[str, Any]) -> Any:
        """The outputs of `run`, as a call returns them."""
        if self._signature is not None:
            return calling.unflatten(self._signature.result, outputs)
        return calling.plain_result(self.interface, outputs)

    def source_dtype(self, output: str) -> str:
        """PyTorch's name for the type that an output had in the source. Empty if unknown."""
        found = leaves(self._signature.result) if self._signature else ()
        return next((leaf.dtype for leaf in found if leaf.feature == output), "")

    def intermediates(
        self,
        inputs: Mapping[str, Any],
        state: State | None = None,
        names: Collection[str] | None = None,
    ) -> dict[str, Tensor]:
        """The result of every op, or of those named, in order. A loop leaves its last values."""
        if names:
            debugging.require_results(self.package, self.functions, names)
        recorder = debugging.Recorder()
        self.run(inputs, state, recorder, names)
        return recorder.values

    def first_non_finite(
        self, inputs: Mapping[str, Any], state: State | None = None
    ) -> debugging.NonFinite | None:
        """The op whose inf or NaN reaches an output; failing that, the first to overflow."""
        tracker = debugging.NonFiniteTracker([self.package])
        self.run(inputs, state, tracker)
        return tracker.cause()

    def _kept_state(self) -> State | None:
        return self.state if self.interface.states else None

    def _choose(self, name: str | None) -> None:
        functions, default = self.package.functions, self.package.default_function
        wanted = entry_of(default) if name is None else name
        chosen = [each for each in functions if wanted in (each, entry_of(each))]
        if not chosen:
            entries = list(dict.fromkeys(map(entry_of, functions)))
            raise PippinError(
                f"There is no function {wanted!r}. The package has {entries}."
                + features.closest(wanted, entries)
            )
        chosen.sort(key=lambda each: each != default)
        first = _feature_names(functions[chosen[0]].interface)
        self.functions = [
            each for each in chosen if _feature_names(functions[each].interface) == first
        ]
        """The functions among which the shapes of the inputs choose."""
        self._signature = self._signatures.functions.get(entry_of(wanted))

    def function_for(self, inputs: Mapping[str, Tensor]) -> str:
        """The function that takes inputs of these shapes."""
        shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        takes = {name: self.package.functions[name].interface.inputs for name in self.functions}
        for name, wanted in takes.items():
            if (problem := features.misfit(shapes, wanted)) is None:
                return name
        if len(takes) > 1:
            listed = features.abridged(f"[{features.describe(each)}]" for each in takes.values())
            problem = f"The shapes given, {shapes}, are not listed. The package takes {listed}."
        raise PippinError(problem)
