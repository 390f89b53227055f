"""Size, loss and time of compression, beside coremltools. Prints one line of JSON for each case.

    python -m benchmarks.compression FOLDER SOURCE [CASE ...]

A case is `pippin:FORMAT`, `round:FORMAT`, `inputs:FORMAT` (calibrated on real inputs), `fit:SIZE`,
`ane:FORMAT` (in that layout), `folded:FORMAT` or `none:FORMAT` (with that `rotation`), or
`coremltools:FORMAT`. coremltools compresses Pippin's float package, so that only the weights
differ. Packages stay in FOLDER, and coremltools' are made only once. Each runs on the portable
runtime, and is compared with PyTorch in float32 on inputs that no case calibrates on. Times are
from checkpoint to package, without verification.
"""

import json
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from sklearn.datasets import load_sample_images

import pippin
from benchmarks.convert import EXAMPLES
from pippin.apple import coremltools
from pippin.compression.loss import language_loss, signal_loss
from pippin.compression.tables import table_kind
from pippin.compression.weights import find_weights
from pippin.conversion.report import size_on_disk
from pippin.package.reader import read
from pippin.verification.prose import passage

CASES = [
    f"{maker}:{format}"
    for format in ("int4", "palette4", "int8")
    for maker in ("coremltools", "round", "pippin")
]
TEXT = passage() + " ".join(topics["execmodel"].split())
WINDOW, WINDOWS = 128, 12
PROSE, PROSE_TOKENS = ("execmodel", "import"), 512


def windows(source, text):
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(source)(text).input_ids)
    return ids.unfold(0, WINDOW, WINDOW)[:WINDOWS]


def crops(picture, count):
    """Squares of a photograph, scaled as ImageNet models expect."""
    random = torch.Generator().manual_seed(0)
    pixels = (torch.tensor(picture).permute(2, 0, 1)[None] / 255 - 0.45) / 0.225
    for _ in range(count):
        side, top, left = (torch.rand(3, generator=random) * torch.tensor([120, 100, 310])).int()
        square = pixels[..., top:, left:][..., : 200 + side, : 200 + side]
        yield {"pixel_values": torch.nn.functional.interpolate(square, 224, mode="bilinear")}


class LanguageSubject:
    example = calibration = None

    def __init__(self, source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        chapters = (" ".join(topics[name].split()) for name in PROSE)
        self.texts = {
            "mixed": windows(source, TEXT).tolist(),
            "prose": [tokenizer(each).input_ids[:PROSE_TOKENS] for each in chapters],
        }
        self.model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        self.expected = {kind: list(map(self.logits, each)) for kind, each in self.texts.items()}

    def logits(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0]

    def loss(self, path):
        package = pippin.load_lm(path, backend="portable")
        return self.divergences(lambda tokens: torch.from_numpy(package.logits(tokens)))

    def divergences(self, logits_of):
        return {
            f"kl_{kind}": round(
                language_loss(texts, self.expected[kind], map(logits_of, texts)).kl, 4
            )
            for kind, texts in self.texts.items()
        }


class SignalSubject:
    def __init__(self, source):
        (name,) = transformers.AutoConfig.from_pretrained(source).architectures
        model = getattr(transformers, name).from_pretrained(source)
        if "pixel_values" in EXAMPLES[source]:
            temple, flower = load_sample_images().images
            self.calibration, self.calls = list(crops(flower, 16)), list(crops(temple, 8))
        else:
            self.calibration, self.calls = (
                [
                    {
                        "input_ids": ids[None].int(),
                        "attention_mask": torch.ones_like(ids)[None].int(),
                    }
                    for ids in windows(source, text)
                ]
                for text in (transformers.GenerationConfig.__doc__, TEXT)
            )
        self.example = self.calibration[0]
        self.expected = [{"first": model(**call)[0]} for call in self.calls]

    def loss(self, path):
        package = pippin.load(path, "portable")
        names = [feature.name for feature in package.interface.inputs]
        results = (package.run(dict(zip(names, call.values(), strict=True))) for call in self.calls)
        found = [{"first": next(iter(result.values()))} for result in results]
        return {"sqnr_db": round(signal_loss(self.expected, found).sqnr, 1)}


def compress_with_coremltools(source, example, format, path):
    floats = path.with_name("float.mlpackage")
    if not floats.exists():
        pippin.convert(source, kwargs=example, path=floats, verify=False)
    optimize = coremltools.optimize.coreml
    package = coremltools.models.MLModel(str(floats), skip_model_load=True)
    weights = find_weights([read(floats)])
    if format.startswith("palette"):
        apply, bits = optimize.palettize_weights, int(format[-1])
        config = optimize.OpPalettizerConfig(
            "kmeans", bits, granularity="per_grouped_channel", group_size=16
        )
        # It would leave these dense, and its package would then be far larger than ours.
        whole = optimize.OpPalettizerConfig("kmeans", bits)
        others = {weight.name: whole for weight in weights if weight.outputs % 16}
    else:
        apply, others = optimize.linear_quantize_weights, {}
        granularity = "per_block" if format == "int4" else "per_channel"
        config = optimize.OpLinearQuantizerConfig(dtype=format, granularity=granularity)
    others |= {weight.name: None for weight in weights if table_kind(weight)}
    apply(package, optimize.OptimizationConfig(config, op_name_configs=others)).save(str(path))


def run(case, source, subject, folder):
    maker, format = case.split(":")
    path, figures = folder / f"{maker}-{format}.mlpackage", {"source": source, "case": case}
    if maker != "coremltools":
        options = {
            "pippin": {"format": format},
            "ane": {"format": format},
            "folded": {"format": format, "rotation": "folded"},
            "none": {"format": format, "rotation": "none"},
            "round": {"format": format, "method": "round"},
            "inputs": {"format": format, "calibration": subject.calibration},
            "fit": {"max_size": format},
        }[maker]
        start = time.perf_counter(), time.process_time()
        chosen = {"compress": pippin.Compression(**options), "verify": False}
        if maker == "ane":
            chosen["layout"] = "ane"
        figures["ops"] = pippin.convert(source, kwargs=subject.example, path=path, **chosen).ops
        figures["seconds"] = round(time.perf_counter() - start[0], 1)
        figures["cpu_seconds"] = round(time.process_time() - start[1], 1)
    elif not path.exists():
        compress_with_coremltools(source, subject.example, format, path)
    return figures | {"mb": round(size_on_disk(path) / 1e6, 2)} | subject.loss(path)


@torch.no_grad()
def main(folder, source, *cases):
    folder = Path(folder, source.rpartition("/")[2])
    folder.mkdir(parents=True, exist_ok=True)
    subject = (SignalSubject if source in EXAMPLES else LanguageSubject)(source)
    for case in cases or CASES:
        print(json.dumps(run(case, source, subject, folder)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
