"""Whisper as the three models that WhisperKit calls, made of transformers' own layers."""

from typing import Any

import torch
from torch import Tensor, nn

from pippin.capture.api import capture
from pippin.capture.program import Capture
from pippin.errors import PippinError
from pippin.package.language_model import LOGITS
from pippin.package.whisperkit import ALIGNMENT, EMBEDS, FEATURES, UPDATES
from pippin.recipes.causal import weightless
from pippin.recipes.front_ends import FrontEnd


def captures(model: Any, front_end: FrontEnd, positions: int) -> list[Capture]:
    """In the order of `package.whisperkit.PARTS`. The cache holds so many `positions`."""
    config, frames = model.config, model.config.max_source_positions
    cache = 1, config.decoder_layers * config.d_model, 1, positions
    step = {
        **{name: torch.zeros(1, dtype=torch.int32) for name in ("input_ids", "cache_length")},
        **{name: torch.zeros(cache) for name in UPDATES},
        "kv_cache_update_mask": torch.zeros(1, positions),
        EMBEDS: torch.zeros(1, config.d_model, 1, frames),
        "decoder_key_padding_mask": torch.zeros(1, positions),
    }
    features = {FEATURES: torch.zeros(1, config.num_mel_bins, 1, 2 * frames)}
    with weightless(model, "sdpa") as (blank, restore_weights):
        made = [
            capture(_AudioEncoder(blank), (), features),
            capture(_MelSpectrogram(front_end), (torch.zeros(front_end.length or 0),)),
            capture(_TextDecoder(blank, alignment_heads(model)), (), step),
        ]
    for each in made:
        restore_weights(each)
    return made


def alignment_heads(model: Any) -> list[tuple[int, int]]:
    """The layer and head of each cross-attention that follows the words in time."""
    config, given = model.config, getattr(model.generation_config, "alignment_heads", None) or []
    heads = [(layer, head) for layer, head in given]
    # Distilled models have kept the list of their teacher, which has more layers.
    if any(layer >= config.decoder_layers for layer, _ in heads):
        return []
    if any(min(pair) < 0 or pair[1] >= config.decoder_attention_heads for pair in heads):
        raise PippinError(f"alignment_heads is {given}, which names a head that the model lacks.")
    return heads


class _MelSpectrogram(nn.Module):
    def __init__(self, front_end: FrontEnd) -> None:
        super().__init__()
        self.front_end = front_end
        self.eval()

    def forward(self, audio: Tensor) -> dict[str, Tensor]:
        return {FEATURES: self.front_end.extract(audio[None])[:, :, None]}


class _AudioEncoder(nn.Module):
    def __init__(self, whisper: Any) -> None:
        super().__init__()
        self.model = whisper.model
        self.eval()

    def forward(self, melspectrogram_features: Tensor) -> dict[str, Tensor]:
        states = self.model.encoder(melspectrogram_features[:, :, 0])[0]
        return {EMBEDS: states.mT[:, :, None]}


class _TextDecoder(nn.Module):
    """One token. Caches have the layers' channels on axis 1, and the positions last."""

    def __init__(self, whisper: Any, heads: list[tuple[int, int]]) -> None:
        super().__init__()
        self.model, self.proj_out, self.heads = whisper.model, whisper.proj_out, heads
        count, width = whisper.config.decoder_attention_heads, whisper.config.d_model
        self.register_buffer("own", torch.eye(count).repeat_interleave(width // count, 1))
        self.eval()

    def forward(
        self,
        input_ids: Tensor,
        cache_length: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        kv_cache_update_mask: Tensor,
        encoder_output_embeds: Tensor,
        decoder_key_padding_mask: Tensor,
    ) -> dict[str, Tensor]:
        decoder, frames = self.model.decoder, encoder_output_embeds.transpose(1, 2)
        positions = nn.functional.embedding(cache_length, decoder.embed_positions.weight)
        x = (decoder.embed_tokens(input_ids) + positions)[None, None]
        caches = (each.chunk(len(decoder.layers), 1) for each in (key_cache, value_cache))
        masks = kv_cache_update_mask, 1 - kv_cache_update_mask, decoder_key_padding_mask
        updates, weights = [], []
        for layer, *held in zip(decoder.layers, *caches, strict=True):
            mixed, new = _to_text(layer.self_attn, layer.self_attn_layer_norm(x), held, *masks)
            x = x + mixed
            heard, attended = _to_sound(
                layer.encoder_attn, layer.encoder_attn_layer_norm(x), frames, self.own
            )
            x = x + heard
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
            updates.append(new)
            weights.append(attended)
        outputs = {LOGITS: self.proj_out(decoder.layer_norm(x)[0])}
        for name, own in zip(UPDATES.values(), zip(*updates, strict=True), strict=True):
            outputs[name] = torch.cat(own, -1).view(1, -1, 1, 1)
        if self.heads:
            chosen = [weights[layer][0, :, head : head + 1] for layer, head in self.heads]
            outputs[ALIGNMENT] = torch.cat(chosen, 1).mean(1)
        return outputs


def _to_text(
    attention: Any, x: Tensor, caches: list[Tensor], here: Tensor, elsewhere: Tensor, hidden: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Self-attention, and the token's key and value. They replace what their slot held before."""
    heads = 1, attention.num_heads, attention.head_dim, -1
    new = [attention.k_proj(x), attention.v_proj(x)]
    keys, values = (
        cache.reshape(heads) * elsewhere + own.view(heads) * here
        for cache, own in zip(caches, new, strict=True)
    )
    query = (attention.q_proj(x) * attention.scaling).view(1, attention.num_heads, 1, -1)
    mixed = (query @ keys + hidden).softmax(-1) @ values.mT
    return attention.out_proj(mixed.reshape(x.shape)), new


def _to_sound(attention: Any, x: Tensor, frames: Tensor, own: Any) -> tuple[Tensor, Tensor]:
    """Cross-attention, and each head's weights. `own` marks each head's channels.

    WhisperKit keeps no keys or values of the sound. Projecting all its frames for every token
    would be most of the work, so q (K e) is computed as (q K) e, and p (V e) as V (p e).
    """
    queries = attention.q_proj(x) * (own * attention.scaling)
    weights = (queries @ attention.k_proj.weight @ frames).softmax(-1)
    mixed = (attention.v_proj(weights @ frames.mT) * own).sum(2, keepdim=True)
    return attention.out_proj(mixed), weights
