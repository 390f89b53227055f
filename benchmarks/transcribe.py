"""A speech model on the portable runtime, beside transformers in float32. Prints a line of JSON.

python -m benchmarks.transcribe PACKAGE SOURCE SECONDS
"""

import json
import sys

import transformers

import pippin
from benchmarks.predict import median_seconds
from pippin.verification.speech import passage_clip

TURNS = 3


def main(path, source, seconds):
    package = pippin.load_lm(path, backend="portable")
    pipeline = transformers.pipeline("automatic-speech-recognition", source, dtype="float32")
    _, samples = passage_clip(package.sample_rate, int(seconds) * package.sample_rate, 0)
    # By default the pipeline searches five beams, which `generate` does not.
    greedy = {"generate_kwargs": {"num_beams": 1}, "return_timestamps": int(seconds) > 30}
    options = greedy if pipeline.model.can_generate() else {}

    def ours():
        return package.generate(audio=samples)

    def theirs():
        return pipeline(samples, **options)["text"].strip()

    figures = {"same_text": ours() == theirs()}
    figures["pippin"], figures["transformers"] = median_seconds([ours, theirs], TURNS)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
