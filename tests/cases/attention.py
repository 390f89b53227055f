"""Attention masks, caches kept as state, and separate flexible lengths."""

import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch.export import Dim

from tests.cases.registry import Case, case
from tests.support.compare import Fn, rand

CLIP = "coremltools: converting the CLIP text encoder of transformers"
GPT2_STATE = "coremltools: a stateful GPT-2 whose package would not load"
LLAMA_STATE = "a stateful Llama package that generated nonsense"
TWO_LENGTHS = "coremltools: attention with separate flexible query and key lengths"


def _causal_mask_in_place(batch, length):
    mask = torch.empty(batch, length, length)
    mask.fill_(tensor(torch.finfo(torch.float32).min))
    mask.triu_(1)
    return mask[:, None]


def _padding_mask(keep):
    blocked = 1.0 - keep[:, None, None, :].float()
    return blocked.masked_fill(blocked.bool(), torch.finfo(torch.float32).min)


def _padded_tokens():
    return tensor([[30, 4, 9, 31, 0], [30, 7, 2, 11, 31]]), tensor(
        [[1, 1, 1, 1, 0], [1, 1, 1, 1, 1]]
    )


@case(CLIP)
def causal_mask_built_in_place():
    """A mask made by empty, fill_ and triu_ was lost from the graph: its variable was not found."""
    return Case(
        Fn(lambda scores: (scores + _causal_mask_in_place(2, 5)).softmax(-1)), (rand(2, 2, 5, 5),)
    )


@case(CLIP)
def causal_mask_filled_with_int_zero():
    """masked_fill_ of a float mask with the integer 0 failed on mismatched dtypes."""

    def attend(scores):
        mask = torch.full((5, 5), torch.finfo(scores.dtype).min)
        steps = torch.arange(5)
        mask.masked_fill_(steps[None, :] <= steps[:, None], 0)
        return (scores + mask).softmax(-1)

    return Case(Fn(attend), (rand(2, 2, 5, 5),))


@case(CLIP)
def old_clip_text_encoder():
    """The in-place causal mask, an integer padding mask and a dict output together did
    not convert.
    """

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(32, 8)
            self.qkv = nn.Linear(8, 24)
            self.norm = nn.LayerNorm(8)

        def forward(self, input_ids, attention_mask):
            batch, length = input_ids.shape
            x = self.embed(input_ids)
            q, k, v = self.qkv(x).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
            scores = (
                q @ k.mT / 2 + _causal_mask_in_place(batch, length) + _padding_mask(attention_mask)
            )
            x = self.norm(x + (scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
            return {
                "last_hidden_state": x,
                "pooler_output": x[torch.arange(batch), input_ids.argmax(-1)],
            }

    return Case(Encoder(), _padded_tokens())


@case(CLIP)
def transformers_clip_text_model():
    """CLIPTextModel converted only after its output class was switched off with
    return_dict=False.
    """
    from transformers import CLIPTextConfig, CLIPTextModel

    config = CLIPTextConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=8,
        pad_token_id=0,
        bos_token_id=30,
        eos_token_id=31,
    )
    return Case(CLIPTextModel(config), _padded_tokens())


class SliceCache(nn.Module):
    """Keys and values of all layers in two buffers; a call writes the positions just before
    ``end``.
    """

    def __init__(self, layers, heads, width):
        super().__init__()
        self.register_buffer("keys", torch.zeros(layers, 1, heads, 16, width))
        self.register_buffer("values", torch.zeros(layers, 1, heads, 16, width))

    def write(self, layer, k, v, end):
        start = end - k.shape[2]
        self.keys[layer, :, :, start:end] = k
        self.values[layer, :, :, start:end] = v
        return self.keys[layer, :, :, :end], self.values[layer, :, :, :end]


def _causal_rows(new, end):
    """The additive mask of the last ``new`` of ``end`` positions."""
    return torch.full((end, end), -65504.0).triu(1)[None, None, end - new :].clone()


def _decoding(module, make_input, steps=((3, 5), (1, 6), (2, 8), (1, 9), (4, 4), (1, 5))):
    """Calls of (new positions, total length); the total is the width of the mask."""
    new, end = Dim("new", min=1, max=8), Dim("end", min=1, max=15)
    calls = [(make_input(n), _causal_rows(n, total)) for n, total in steps]
    return Case(
        module, calls[0], dynamic_shapes=({1: new}, {2: new, 3: end}), other_inputs=calls[1:]
    )


class _CachedDecoder(nn.Module):
    """A transformers decoder whose attention layers write to a SliceCache."""

    def __init__(self, model, cache):
        super().__init__()
        self.model, self.cache = model, cache

    def forward(self, input_ids, causal_mask):
        end = causal_mask.shape[-1]
        start = end - input_ids.shape[1]
        cache = self.cache

        class Past:
            def update(self, k, v, layer, *args, **kwargs):
                return cache.write(layer, k, v, end)

            def get_seq_length(self, *args):
                return start

        positions = torch.arange(start, end)[None]
        return self.model(
            input_ids,
            attention_mask=causal_mask,
            position_ids=positions,
            past_key_values=Past(),
            use_cache=True,
        ).logits


@case(GPT2_STATE)
def kv_cache_slice_update():
    """A cache buffer written through a slice whose bounds come from input sizes gave a package that
    would not load.
    """

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.ModuleList(nn.Linear(8, 24) for _ in range(2))
            self.cache = SliceCache(layers=2, heads=2, width=4)

        def forward(self, x, causal_mask):
            for layer, qkv in enumerate(self.qkv):
                q, k, v = qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
                k, v = self.cache.write(layer, k, v, causal_mask.shape[-1])
                x = x + F.scaled_dot_product_attention(q, k, v, causal_mask).transpose(
                    1, 2
                ).flatten(2)
            return x

    return _decoding(Attention(), lambda n: rand(1, n, 8))


@case(GPT2_STATE)
def mask_written_into_flexible_tail():
    """A flexible mask written into the tail of a longer one; the load error went away without the
    mask.
    """

    def extend(scores, keep):
        length = keep.shape[-1]
        whole = torch.ones(1, 4 + length)
        whole[:, -length:] = keep
        return (scores + _padding_mask(whole)[..., -length:]).softmax(-1)

    def call(length):
        return rand(1, 2, length, length), (torch.arange(length) % 3 != 1).float()[None]

    length = Dim("length", min=1, max=16)
    return Case(
        Fn(extend),
        call(5),
        dynamic_shapes=({2: length, 3: length}, {1: length}),
        other_inputs=[call(1), call(16)],
    )


@case(GPT2_STATE)
def transformers_gpt2_with_state():
    """GPT-2 with a slice-updated cache converted, but Core ML could not build an execution plan for
    it.
    """
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=32,
        n_positions=16,
        n_embd=16,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=1,
    )
    decoder = _CachedDecoder(GPT2LMHeadModel(config), SliceCache(layers=2, heads=2, width=8))
    return _decoding(decoder, lambda n: torch.randint(32, (1, n)))


@case(LLAMA_STATE)
def transformers_llama_with_state():
    """Calls with int64 ids were rejected, and a decoding loop with a hand-made mask repeated one
    word.
    """
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=4,
        max_position_embeddings=16,
        initializer_range=0.2,
    )
    decoder = _CachedDecoder(LlamaForCausalLM(config), SliceCache(layers=2, heads=2, width=4))
    return _decoding(decoder, lambda n: torch.randint(32, (1, n)))


def _two_lengths(fn):
    def call(queries, keys):
        return rand(1, 2, 4, queries), rand(1, 2, 4, keys), rand(1, 2, 4, keys)

    queries, keys = Dim("queries", min=2, max=8), Dim("keys", min=2, max=32)
    return Case(
        Fn(fn),
        call(3, 16),
        dynamic_shapes=({3: queries}, {3: keys}, {3: keys}),
        other_inputs=[call(3, 32), call(8, 16), call(8, 32), call(8, 2)],
    )


def _attend(q, k, v):
    return v @ (q.mT @ k * 0.5).softmax(-1).mT


@case(TWO_LENGTHS)
def attention_two_lengths():
    """Prediction threw unless the query length and the key length were picked at the same list
    position.
    """
    return _two_lengths(_attend)


@case(TWO_LENGTHS)
def attention_two_lengths_returns_input():
    """With the keys returned as a second output, mixed lengths raised nothing and the inputs read
    as zeros.
    """
    return _two_lengths(lambda q, k, v: (_attend(q, k, v), k))
