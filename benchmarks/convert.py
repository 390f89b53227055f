"""One conversion, from checkpoint to saved package, in this process. Prints one line of JSON.

    python -m benchmarks.convert pippin|trace|export SOURCE OUT.mlpackage [OPTIONS_AS_JSON]

`trace` and `export` are coremltools' two routes. Sources in `EXAMPLES` are converted at fixed
shapes; any other is converted as `pippin convert` would.
"""

import json
import sys

import torch
import transformers

from benchmarks.measure import measured

torch.manual_seed(0)
IMAGE = {"pixel_values": torch.rand(1, 3, 224, 224)}
TOKENS = torch.arange(1000, 1128, dtype=torch.int32)[None]
EXAMPLES = {
    "sentence-transformers/all-MiniLM-L6-v2": {
        "input_ids": TOKENS,
        "attention_mask": torch.ones_like(TOKENS),
    },
    "microsoft/resnet-50": IMAGE,
    "google/vit-base-patch16-224": IMAGE,
}


class Flat(torch.nn.Module):
    """coremltools takes only tensors by position, and returns only tuples of them."""

    def __init__(self, model, inputs):
        super().__init__()
        self.model = model
        self.names = [name for name, item in inputs.items() if isinstance(item, torch.Tensor)]
        self.options = {name: item for name, item in inputs.items() if name not in self.names}

    def forward(self, *arguments):
        given = dict(zip(self.names, arguments, strict=True))
        results = torch.utils._pytree.tree_leaves(self.model(**given, **self.options))
        return tuple(result for result in results if isinstance(result, torch.Tensor))


@torch.no_grad()
def with_coremltools(model, inputs, path, route):
    import coremltools

    flat = Flat(model, inputs).eval()
    example = tuple(inputs[name] for name in flat.names)
    if route == "trace":
        program = torch.jit.trace(flat, example, check_trace=False)
        types = [coremltools.TensorType(shape=x.shape, dtype=x.numpy().dtype.type) for x in example]
    else:
        program, types = torch.export.export(flat, example).run_decompositions({}), None
    package = coremltools.convert(
        program,
        inputs=types,
        minimum_deployment_target=coremltools.target.iOS18,
        skip_model_load=True,
    )
    package.save(str(path))
    (block,) = package.get_spec().mlProgram.functions["main"].block_specializations.values()
    return sum(op.type != "const" for op in block.operations)


def convert(converter, source, path, options="{}"):
    if converter == "pippin":
        import pippin

        chosen = {"verify": False} | json.loads(options)
        if "compress" in chosen:
            chosen["compress"] = pippin.Compression(**chosen["compress"])
        return pippin.convert(source, kwargs=EXAMPLES.get(source), path=path, **chosen).ops
    (name,) = transformers.AutoConfig.from_pretrained(source).architectures
    model = getattr(transformers, name).from_pretrained(source)
    return with_coremltools(model, EXAMPLES[source], path, converter)


if __name__ == "__main__":
    with measured() as figures:
        figures["ops"] = convert(*sys.argv[1:])
