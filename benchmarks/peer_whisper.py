"""The baseline: the four functions of a Whisper package, converted by coremltools alone.

    python -m benchmarks.peer_whisper SOURCE OUT.mlpackage

It takes the faster of coremltools' two routes, torch.jit.trace, and needs coremltools 9.1.
"""

import sys
import tempfile
from pathlib import Path

import coremltools as ct
import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoFeatureExtractor, WhisperForConditionalGeneration

from benchmarks.measure import measured

LENGTHS = {"prefill": 8, "decode": 1}


class Features(torch.nn.Module):
    def __init__(self, extractor):
        super().__init__()
        self.size, self.hop = extractor.n_fft, extractor.hop_length
        self.register_buffer("window", torch.hann_window(self.size))
        self.register_buffer("filters", torch.tensor(extractor.mel_filters.T, dtype=torch.float32))

    def forward(self, audio):
        spectrum = torch.stft(audio, self.size, self.hop, window=self.window, return_complex=True)
        levels = (self.filters @ (spectrum.abs() ** 2)[..., :-1]).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4


def heads(x, attention):
    return x.view(1, -1, attention.num_heads, attention.head_dim).transpose(1, 2)


def attend(attention, x, keys, values, mask=None):
    mixed = F.scaled_dot_product_attention(
        heads(attention.q_proj(x), attention), keys, values, mask
    )
    return attention.out_proj(mixed.transpose(1, 2).flatten(2))


class Encode(torch.nn.Module):
    def __init__(self, whisper):
        super().__init__()
        self.model = whisper.model

    def forward(self, features):
        states = self.model.encoder(features)[0]
        crossing = (layer.encoder_attn for layer in self.model.decoder.layers)
        return tuple(heads(p(states), x) for x in crossing for p in (x.k_proj, x.v_proj))


class Decode(torch.nn.Module):
    def __init__(self, whisper, length):
        super().__init__()
        config, self.whisper, self.length = whisper.config, whisper, length
        count = config.decoder_attention_heads
        shape = config.decoder_layers, 1, count, config.max_target_positions
        self.register_buffer("keyCache", torch.zeros(*shape, config.d_model // count))
        self.register_buffer("valueCache", torch.zeros_like(self.keyCache))

    def forward(self, ids, position, mask, *encoded):
        decoder, start = self.whisper.model.decoder, position[0]
        places = F.embedding(start + torch.arange(self.length), decoder.embed_positions.weight)
        x = decoder.embed_tokens(ids) + places
        for n, layer in enumerate(decoder.layers):
            own, normed = layer.self_attn, layer.self_attn_layer_norm(x)
            self.keyCache[n, :, :, start : start + self.length] = heads(own.k_proj(normed), own)
            self.valueCache[n, :, :, start : start + self.length] = heads(own.v_proj(normed), own)
            x = x + attend(own, normed, self.keyCache[n], self.valueCache[n], mask)
            normed = layer.encoder_attn_layer_norm(x)
            x = x + attend(layer.encoder_attn, normed, *encoded[2 * n : 2 * n + 2])
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return self.whisper.proj_out(decoder.layer_norm(x))


def converted(module, *example, **options):
    return ct.convert(
        torch.jit.trace(module.eval(), example, check_trace=False),
        inputs=[ct.TensorType(shape=x.shape, dtype=x.numpy().dtype.type) for x in example],
        minimum_deployment_target=ct.target.iOS18,
        skip_model_load=True,
        **options,
    )


def functions(source):
    model = WhisperForConditionalGeneration.from_pretrained(source, dtype=torch.float32)
    extractor, config = AutoFeatureExtractor.from_pretrained(source), model.config
    audio, exactly = torch.zeros(1, extractor.n_samples), ct.precision.FLOAT32
    yield "features", converted(Features(extractor), audio, compute_precision=exactly)
    features = torch.zeros(1, extractor.feature_size, extractor.nb_max_frames)
    yield "encode", converted(Encode(model), features)
    states = torch.zeros(1, config.max_source_positions, config.d_model)
    key = heads(states, model.model.decoder.layers[0].encoder_attn)
    encoded = [key.clone() for _ in range(2 * config.decoder_layers)]
    for name, length in LENGTHS.items():
        step = Decode(model, length)
        cache = ct.TensorType(shape=step.keyCache.shape, dtype=np.float16)
        held = [ct.StateType(cache, name=each) for each in ("keyCache", "valueCache")]
        ids, position = torch.zeros(1, length).int(), torch.zeros(1).int()
        mask = torch.zeros(1, 1, length, config.max_target_positions)
        yield name, converted(step, ids, position, mask, *encoded, states=held)


@torch.no_grad()
def convert(source, out):
    whole, ops = ct.utils.MultiFunctionDescriptor(), 0
    with tempfile.TemporaryDirectory() as folder:
        for name, package in functions(source):
            package.save(path := str(Path(folder, f"{name}.mlpackage")))
            whole.add_function(path, "main", name)
            (block,) = package.get_spec().mlProgram.functions["main"].block_specializations.values()
            ops += sum(op.type != "const" for op in block.operations)
        whole.default_function_name = "decode"
        ct.utils.save_multifunction(whole, out)
    return ops


if __name__ == "__main__":
    with measured() as figures:
        figures["ops"] = convert(*sys.argv[1:])
