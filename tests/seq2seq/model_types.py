"""What becomes of each type of encoder-decoder, and its section of docs/model-types.md."""

import textwrap

import transformers

from tests.seq2seq import audio_model_types as audio
from tests.support.seq2seq_types import MAPPINGS

PICTURES = ["florence2", "pix2struct", "pp_formulanet", "udop", "vision-encoder-decoder"]
# The cause, and what the refusal says of it.
REFUSED = {
    "dia": ("It writes sound, and not text", "several streams of sound codes"),
    "led": ("Global attention that is chosen in Python", "longformer_self_attn"),
    "pop2piano": ("An encoder of several inputs", "reads input_ids, input_features"),
    "prophetnet": ("Several streams of attention", r"prophetnet\.decoder.*between tokens"),
    "udop": ("An encoder of several inputs", "reads input_ids, pixel_values, bbox"),
}
_AUDIO = {*audio.CONVERTED, *audio.REFUSED}
TYPES = [
    *((name, "seq2seq") for name in MAPPINGS["seq2seq"] if name not in _AUDIO),
    *((name, "speech") for name in MAPPINGS["speech"] if name not in _AUDIO),
    *((name, "image") for name in PICTURES),
]
CONVERTED = [each for each in TYPES if each[0] not in REFUSED]


def converted_of(mapping):
    return [name for name in MAPPINGS[mapping] if name not in REFUSED | audio.REFUSED]


def section(rows):
    """`rows` makes a table's rows from the label of each type."""
    counts = (f"{len(converted_of(x))} of the {len(MAPPINGS[x])}" for x in ("seq2seq", "speech"))
    summary = textwrap.fill(
        "In transformers {}, {} types in the seq2seq mapping convert, and {} in the speech-seq2seq"
        " mapping. Both list language models that hear, as well as"
        " [encoder-decoders](translation.md). `make sweep` builds a tiny model of each, gives the"
        " package a source, a prompt, single tokens and a second text that shares a prefix, and"
        " compares the logits with a whole pass. In `gpu` each token must be within 1%, and in"
        " `ane` within 2%. An encoder's sound is given as the model's own input, padded as in a"
        " batch. The language models get a recording, and {} of them need torchaudio.".format(
            transformers.__version__, *counts, len(audio.NEED_TORCHAUDIO)
        ),
        100,
        break_on_hyphens=False,
    )
    reads = {"seq2seq": "Text", "speech": "Sound", "image": "A picture"}
    kinds = [{name: reads[x] for name, x in CONVERTED if x == mapping} for mapping in reads]
    kinds.append(dict.fromkeys(audio.CONVERTED, "Sound, among the tokens of a prompt"))
    tables = "\n".join(map(rows, kinds))
    return f"""## Encoder-decoders

{summary}

| It reads | Converts |
|---|---|
{tables}

| Cause | Refused |
|---|---|
{rows({name: cause for name, (cause, _) in (REFUSED | audio.REFUSED).items()})}
"""
