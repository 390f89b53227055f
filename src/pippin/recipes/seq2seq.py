"""The recipe for an encoder-decoder.

It captures one pass of the whole model for each size of source. What does not depend on the
decoder's tokens becomes the encoder's function, and the rest is a decoder like any other.
"""

from typing import Any

import torch
from torch import Tensor

from pippin.capture.api import capture
from pippin.errors import PippinError
from pippin.graph.decoder import Decoder
from pippin.graph.encoder import Encoder, split_off_encoder
from pippin.graph.passes.norms import fuse_rms_norms
from pippin.graph.passes.simplify import simplify
from pippin.recipes.bundle import Bundle
from pippin.recipes.causal import finish_decoder, fix_rotary_frequencies, uncacheable, weightless
from pippin.recipes.encoder_inputs import EncoderInputs, Inputs
from pippin.recipes.interfaces import NAME, Recording, recording
from pippin.recipes.source import Source


def bundle(source: Source, context: int, inputs: EncoderInputs) -> Bundle:
    if getattr(source.model.config.get_text_config(decoder=True), "num_channels", 1) > 1:
        raise uncacheable(source.model, "it writes several streams of sound codes, and not text")
    start = start_token(source.model)
    examples = [{name: x[name] for name in inputs.roles} for x in inputs.examples.values()]
    encoders: list[Encoder] = []
    with weightless(source.model, NAME) as (model, restore_weights):
        fix_rotary_frequencies(model, context)
        _take_source(model, inputs)
        decoders = [_capture(model, context, each) for each in examples]
    for size, decoder in zip(inputs.examples, decoders, strict=True):
        restore_weights(decoder.capture)
        encoders.append(encoder := split_off_encoder(decoder, inputs.roles, size))
        fuse_rms_norms(encoder.graph)
        finish_decoder(decoder, source.model)
    made = Bundle.of(source, decoders)
    made.encoders, made.vocabulary.start_tokens = encoders, [start]
    if "source_ids" in inputs.roles.values():
        modules = source.model.get_encoder().modules()
        table = next(each for each in modules if isinstance(each, torch.nn.Embedding))
        made.vocabulary.source_vocabulary = table.num_embeddings
    return made


def start_token(model: Any) -> int:
    """The token that transformers gives the decoder first."""
    for name in ("decoder_start_token_id", "bos_token_id"):
        for holder in (model.generation_config, model.config):
            if isinstance(token := getattr(holder, name, None), int):
                return token
    raise PippinError(
        f"This {type(model).__name__} does not say which token starts its text. Set"
        " decoder_start_token_id in its generation config."
    )


def _capture(model: Any, context: int, example: Inputs) -> Decoder:
    ids = torch.ones(1, 3, dtype=torch.long)
    lengths = {1: torch.export.Dim("length", min=1, max=context)}, [None] * len(example)
    with recording(Recording(context, writes_masks=True)):
        captured = capture(model, (ids, list(example.values())), None, lengths)
    captured.inputs = dict(zip(["", *example], captured.inputs.values(), strict=True))
    decoder = Decoder(captured, context)
    simplify(decoder)
    return decoder


def _take_source(model: Any, inputs: EncoderInputs) -> None:
    """Makes the model go from the decoder's ids and the source's tensors to logits."""
    whole_forward = model.forward

    def forward(ids: Tensor, source: list[Tensor]) -> Tensor:
        given = dict(zip(inputs.roles, source, strict=True))
        options = {"use_cache": False, "return_dict": True}
        # Without a mask, some models hide the tokens that equal their padding. `generate` does not.
        target = {"decoder_input_ids": ids, "decoder_attention_mask": torch.ones_like(ids)}
        return whole_forward(**given, **target, **options).logits

    model.forward = forward
