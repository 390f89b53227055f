"""A language model on the portable runtime, beside transformers in float32. Prints a line of JSON.

    python -m benchmarks.decode FP16_PACKAGE INT4_PACKAGE [--no-round-fp16] [--gguf FILE ...]

Both are packages of `SOURCE` in the `gpu` layout, by Pippin or by `benchmarks.peer_llm`. All three
models are fed the same text, so the line also says how closely the fp16 one follows transformers.
coremltools' package overflows fp16 in its norms, and follows only with `--no-round-fp16`.
`--gguf` also times llama.cpp, through llama-cpp-python, on files from `benchmarks.llama_cpp`.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import pippin
from benchmarks.predict import median_seconds

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "An apple tree grown from seed is never quite like its parent, so growers graft a cutting of"
    " the variety that they want onto hardy roots. The first fruit comes a few years later. "
) * 8
PROMPT_TOKENS = 128
TURNS, TOKENS_A_TURN = 5, 16


def package_sessions(path, **options):
    """A function that starts a text, and gives a function from its next tokens to their logits."""
    model = pippin.load(path, backend="portable", **options)

    def start():
        state, seen = model.make_state(), []

        def feed(tokens):
            mask = torch.full((1, 1, len(tokens), len(seen) + len(tokens)), -1e4).triu(
                len(seen) + 1
            )
            seen.extend(tokens)
            return model.run({"inputIds": [tokens], "causalMask": mask}, state)["logits"][0].float()

        return feed

    return start


def transformers_sessions():
    model = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)

    def start():
        cache = DynamicCache(config=model.config)
        return lambda tokens: model(torch.tensor([tokens]), past_key_values=cache).logits[0]

    return start


def llama_cpp_sessions(file):
    """Its logits are not fetched."""
    from llama_cpp import Llama

    threads = torch.get_num_threads()
    model = Llama(str(file), n_threads=threads, n_threads_batch=threads, verbose=False)

    def start():
        model.reset()
        return model.eval

    return start


def decoder(start, tokens):
    """Feeds the prompt, and gives a function that decodes one turn, and all logits so far."""
    feed, rest = start(), iter(tokens[PROMPT_TOKENS:])
    logits = [feed(tokens[:PROMPT_TOKENS])]
    return lambda: logits.extend(feed([next(rest)]) for _ in range(TOKENS_A_TURN)), logits


@torch.inference_mode()
def main(fp16_package, int4_package, round_fp16, gguf):
    tokens = AutoTokenizer.from_pretrained(SOURCE).encode(TEXT)
    starts = {
        "fp16": package_sessions(fp16_package, round_fp16=round_fp16),
        "int4": package_sessions(int4_package),
        "transformers": transformers_sessions(),
        **{f"llama_cpp_{file.stem}": llama_cpp_sessions(file) for file in gguf},
    }
    steps, logits = zip(*(decoder(start, tokens) for start in starts.values()), strict=True)
    decode = median_seconds(steps, TURNS)
    prompts = [lambda start=start: start()(tokens[:PROMPT_TOKENS]) for start in starts.values()]
    prefill = median_seconds(prompts, TURNS)

    ours, _, theirs = (torch.cat(each).log_softmax(-1) for each in logits[:3])
    figures = {}
    for name, step, prompt in zip(starts, decode, prefill, strict=True):
        figures[f"{name}_tokens_per_second"] = round(TOKENS_A_TURN / step, 1)
        figures[f"{name}_prefill_seconds"] = round(prompt, 3)
    figures["fp16_same_top_token"] = (ours.argmax(-1) == theirs.argmax(-1)).float().mean().item()
    figures["fp16_mean_kl"] = (theirs.exp() * (theirs - ours)).sum(-1).mean().item()
    print(json.dumps(figures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fp16_package")
    parser.add_argument("int4_package")
    parser.add_argument("--no-round-fp16", dest="round_fp16", action="store_false")
    parser.add_argument("--gguf", nargs="+", type=Path, default=[])
    main(**vars(parser.parse_args()))
