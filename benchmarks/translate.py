"""An encoder-decoder on the portable runtime, beside transformers in float32. Prints JSON.

python -m benchmarks.translate PACKAGE SOURCE [PREFIX]
"""

import json
import sys

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import pippin
from benchmarks.decode import TEXT
from benchmarks.predict import median_seconds

TURNS, MOST_TOKENS = 3, 100


def main(path, source, prefix=""):
    package = pippin.load_lm(path, backend="portable")
    model, tokenizer = (x.from_pretrained(source) for x in (AutoModelForSeq2SeqLM, AutoTokenizer))
    prompt = prefix + TEXT[: len(TEXT) // 4]

    def ours():
        return package.generate(prompt, MOST_TOKENS)

    def theirs():
        ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=MOST_TOKENS)
        return tokenizer.decode(ids[0], skip_special_tokens=True)

    figures = {"same_text": ours() == theirs()}
    figures["pippin"], figures["transformers"] = median_seconds([ours, theirs], TURNS)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
