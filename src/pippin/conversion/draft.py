"""A job whose functions are lowered, and whose precision verification settles."""

import functools
from abc import abstractmethod
from collections.abc import Collection

from pippin.conversion.classifier import add_classifier
from pippin.conversion.images import add_images
from pippin.conversion.job import Job
from pippin.conversion.options import Options
from pippin.conversion.precision import calls_to_keep
from pippin.errors import PippinError
from pippin.lowering import Lowered, finish
from pippin.package.program import Model, Origin
from pippin.package.types import Target
from pippin.runtime import LoadedModel, from_model
from pippin.verification.agreement import FULL_TOLERANCE, HALF_TOLERANCE, Agreement
from pippin.verification.reference import Reference


class Draft(Job):
    computes_in_half = False
    """Whether the source itself rounds to 16 bits, so that even fp32 matches it only loosely."""

    def __init__(self, functions: dict[str, Lowered], options: Options) -> None:
        if len(functions) > 1 and options.target < Target.IOS18:
            raise PippinError(
                "Several entry points or varying sizes need several functions in the package, which"
                ' Core ML has only from ios18. Pass target="ios18".'
            )
        self._functions = functions
        self._options = options
        self._kept: Collection[Origin] | None = None if options.precision == "float32" else ()
        self._failed = Agreement(HALF_TOLERANCE)

    @abstractmethod
    def make_reference(self) -> Reference: ...

    def describe(self, model: Model) -> None:
        """Adds metadata to the finished model."""

    @functools.cached_property
    def reference(self) -> Reference:
        return self.make_reference()

    def models(self) -> list[Model]:
        return [self._build(self._kept)]

    def verify(self, models: list[Model]) -> Agreement:
        return self.judge(from_model(models[0], ops=self.reference.ops))

    def judge(self, package: LoadedModel) -> Agreement:
        is_loose = self._options.precision != "float32" or self.computes_in_half
        agreement = self.reference.judge(package, HALF_TOLERANCE if is_loose else FULL_TOLERANCE)
        if agreement.matches:
            return agreement
        self._failed = agreement
        if self._options.precision == "float16":
            advice = 'With precision="auto", what float16 cannot hold stays in float32.'
        else:
            advice = (
                "It differs in float32 too. Look there for code that torch.export cannot see, such"
                " as randomness or Python state; if there is none, this is a fault in Pippin."
            )
        raise self.reference.mismatch(package, agreement, advice)

    def mend(self) -> bool:
        if self._options.precision != "auto":
            return False
        full = from_model(self._build(None), ops=self.reference.ops)
        is_sound = self.reference.judge(full, HALF_TOLERANCE).matches
        self._kept = calls_to_keep(self._build, self.reference, self._failed) if is_sound else None
        return True

    def kept_in_float32(self) -> list[str]:
        if self._options.precision != "auto":
            return []
        if self._kept is None:
            return ["everything"]
        origins = (
            op.origin for each in self._functions.values() for op in each.function.block.walk()
        )
        kept = dict.fromkeys(origin for origin in origins if origin in self._kept and origin.call)
        return [
            " ".join(
                filter(None, (o.call, o.module and f"in {o.module}", o.source and f"({o.source})"))
            )
            for o in kept
        ]

    def _build(self, kept: Collection[Origin] | None) -> Model:
        wide, functions = set(kept or ()), {}
        for name, lowered in self._functions.items():
            keep = (op for op in lowered.function.block.walk() if op.origin in wide)
            functions[name] = finish(lowered, half=kept is not None, keep=keep)
            add_images(functions[name], self._options.images or {})
            if self._options.labels is not None:
                add_classifier(functions[name], self._options.labels)
        model = Model(self._options.target, functions, next(iter(functions)))
        model.attachments.update(self._options.attachments or {})
        self.describe(model)
        return model
