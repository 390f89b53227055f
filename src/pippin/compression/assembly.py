"""Models with their weights swapped for compressed ones."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pippin.compression.activations import ActivationGrid, ActivationGrids
from pippin.compression.decoding import Decoded
from pippin.compression.encoded import Encoded
from pippin.compression.rewriting import Inputs, Inserter, rewritten
from pippin.package import origins
from pippin.package.constant import Constant
from pippin.package.encoding import encode_model
from pippin.package.program import Model, Operand, Operation
from pippin.package.proto import Model_pb2

# At most: a blob's record and padding, an offset that refers to it, and an item of the manifest.
_BLOB_BYTES, _OFFSET_BYTES, _ITEM_BYTES = 128, 16, 400


@dataclass
class Substitution:
    weights: dict[Constant, Encoded]
    activations: ActivationGrids = field(default_factory=dict)

    def packaged(self, models: Sequence[Model]) -> list[Model]:
        """As they are saved, with an op to decode each weight."""
        return self._applied(models, dense=False)

    def meant(self, models: Sequence[Model]) -> list[Model]:
        """With the values that we mean those ops to give, as plain constants."""
        return self._applied(models, dense=True)

    def _applied(self, models: Sequence[Model], dense: bool) -> list[Model]:
        def swapped(operand: Operand, grid: ActivationGrid | None, inserter: Inserter) -> Operand:
            if not isinstance(operand, Constant):
                return grid.apply(operand, inserter) if grid else operand
            if (encoded := self.weights.get(operand)) is None:
                if isinstance(operand, Decoded) and not dense:
                    return operand.as_it_was(inserter, models[0].target)
                return operand
            if dense:
                return encoded.dense
            op_type, inputs = encoded.operation
            return inserter.insert(op_type, encoded.weight.name, operand.type, **inputs)

        def rewrite(operation: Operation, inserter: Inserter) -> Inputs:
            return {
                name: tuple(
                    swapped(operand, self.activations.get((operation, name)), inserter)
                    for operand in operands
                )
                for name, operands in operation.inputs.items()
            }

        return [rewritten(model, rewrite) for model in models]


def constant_bytes(models: Sequence[Model]) -> int:
    return sum(constant.nbytes for model in models for constant in model.constants())


def quantizers(models: Sequence[Model]) -> int:
    """How many activations are rounded to eight bits."""
    functions = (each for model in models for each in model.programs().values())
    return sum(op.type == "quantize" for each in functions for op in each.block.walk())


def package_bytes(models: Sequence[Model]) -> int:
    """A close upper bound on what the models take on disk. No large weight is computed."""
    total = 0
    for model in models:
        model = replace(model, attachments=dict(model.attachments))
        origins.attach(model)
        spec, blobs = Model_pb2.Model(), defaultdict[Constant, list](list)
        encode_model(model, spec, blobs)
        files = [spec.ByteSize(), _BLOB_BYTES, *map(len, model.attachments.values())]
        total += sum(files) + _ITEM_BYTES * len(files)
        for blob, uses in blobs.items():
            total += blob.nbytes + _BLOB_BYTES + _OFFSET_BYTES * len(uses)
    return total
