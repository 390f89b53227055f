"""Speech recognition, detection and synthesis, codecs and source separation."""

import sys
import tempfile
from unittest import mock

import torch
from torch.export import Dim

from tests.wild.registry import Wild, model, models, sound


def frames(batch, length, width):
    """Features and their lengths, the longest of which fills the batch."""
    lengths = torch.randint(2, length, (batch,)).index_fill(0, torch.randint(batch, (1,)), length)
    return torch.randn(batch, length, width), lengths


@models("torchaudio", conformer=False, conformer_at_ranges=True)
def conformer(is_flexible):
    from torchaudio.models import Conformer

    built = Wild(Conformer(16, 2, 32, 2, 5).eval(), lambda: frames(2, 12, 16))
    if is_flexible:
        built.options = {"dynamic_shapes": ({1: Dim("length", min=3, max=64)}, None)}
        built.other_calls = [lambda: frames(2, 31, 16)]
    return built


@models("torchaudio", emformer="forward", emformer_streaming="infer")
def emformer(method):
    from torchaudio.models import Emformer

    net = Emformer(
        16, 2, 32, 2, 4, left_context_length=6, right_context_length=1, max_memory_size=2
    )
    if method == "forward":
        return Wild(net.eval(), lambda: frames(2, 13, 16))

    def after_some_chunks():
        states = None
        for _ in range(int(torch.randint(1, 5, ()))):
            *_, states = net.infer(torch.randn(1, 5, 16), torch.tensor([5]), states)
        return torch.randn(1, 5, 16), torch.tensor([5]), states

    return Wild(net.eval().infer, after_some_chunks)


@model("torchaudio")
def wav2vec2():
    from torchaudio.models import wav2vec2_model

    convolutions = [(8, 10, 5), (8, 3, 2)]
    encoder = (16, 0, 4, 2, 2, 2, 0, 32, 0, 0, False, 0, 7)
    net = wav2vec2_model("group_norm", convolutions, False, *encoder)
    return Wild(net.eval(), lambda: (sound(2, 400), torch.randint(200, 400, (2,))))


@model("torchaudio")
def conv_tasnet():
    from torchaudio.models import ConvTasNet

    return Wild(ConvTasNet(2, 16, 16, 3, 8, 16, 2, 2).eval(), lambda: (sound(1, 1, 500),))


@model("torchaudio")
def deep_speech():
    from torchaudio.models import DeepSpeech

    return Wild(DeepSpeech(8, 16, 5).eval(), lambda: (torch.randn(1, 1, 12, 8) * 30,))


@model("torchaudio")
def tacotron2_encoder():
    from torchaudio.models.tacotron2 import _Encoder

    def call():
        features, lengths = frames(3, 9, 16)
        return features.mT, lengths.sort(descending=True).values

    return Wild(_Encoder(16, 2, 3).eval(), call)


@models(
    "torchaudio",
    mfcc=("MFCC", {"n_mfcc": 8, "melkwargs": {"n_fft": 128, "n_mels": 16}}),
    resample=("Resample", {"orig_freq": 16000, "new_freq": 12000}),
)
def transform(name, options):
    from torchaudio import transforms

    return Wild(getattr(transforms, name)(**options).eval(), lambda: (sound(1, 1600),))


@model("silero")
def vad():
    from silero_vad import load_silero_vad

    return Wild(load_silero_vad(), lambda: (sound(1, 512), 16000))


@model("transformers")
def vits():
    from transformers import VitsConfig, VitsModel

    config = VitsConfig(
        **dict.fromkeys(("hidden_size", "flow_size", "ffn_dim", "upsample_initial_channel"), 16),
        num_hidden_layers=1,
        upsample_rates=[4, 2],
        upsample_kernel_sizes=[8, 4],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1, 3]],
        prior_encoder_num_flows=2,
        prior_encoder_num_wavenet_layers=1,
        posterior_encoder_num_wavenet_layers=1,
        duration_predictor_num_flows=2,
    )
    return Wild(VitsModel(config).eval(), lambda: (torch.randint(38, (1, 9)),))


@model("kokoro")
def kokoro():
    # Its package imports the library that turns text into phonemes, which the model does not use.
    sys.modules.setdefault("misaki", mock.MagicMock())
    from kokoro import KModel

    bert = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = {
        "vocab": {},
        "n_token": 30,
        "plbert": {**bert, "num_hidden_layers": 1},
        "hidden_dim": 512,
        "style_dim": 128,
        "n_layer": 1,
        "max_dur": 4,
        "dropout": 0.2,
        "text_encoder_kernel_size": 5,
        "n_mels": 80,
        "istftnet": {
            "upsample_kernel_sizes": [20, 12],
            "upsample_rates": [10, 6],
            "gen_istft_hop_size": 5,
            "gen_istft_n_fft": 20,
            "upsample_initial_channel": 512,
            "resblock_dilation_sizes": [[1, 3, 5]],
            "resblock_kernel_sizes": [3],
        },
    }
    with tempfile.NamedTemporaryFile() as no_weights:
        torch.save({}, no_weights.name)
        net = KModel("kokoro", config, no_weights.name).eval()
    # It feeds a phase to layers, and rounding turns a phase of pi into -pi. In the first frame,
    # which is symmetric, PyTorch's own float32 and float64 differ so too.
    return Wild(
        net.forward_with_tokens,
        lambda: (torch.randint(30, (1, 4)), torch.randn(1, 256)),
        {"precision": "float32"},
        split=lambda tensors: ([], [tensors[0][600:], tensors[1]]),
    )


@models("demucs", demucs="Demucs", hdemucs="HDemucs", htdemucs="HTDemucs")
def demucs(name):
    from demucs.demucs import Demucs
    from demucs.hdemucs import HDemucs
    from demucs.htdemucs import HTDemucs

    sources = ["drums", "vocals"]
    net = {
        "Demucs": lambda: Demucs(
            sources, channels=4, depth=3, dconv_lstm=2, dconv_attn=2, rescale=0.5
        ),
        "HDemucs": lambda: HDemucs(sources, channels=8, depth=3, nfft=256),
        "HTDemucs": lambda: HTDemucs(
            sources,
            channels=8,
            depth=2,
            nfft=256,
            t_layers=2,
            t_heads=2,
            segment=1,
            samplerate=1024,
        ),
    }[name]()
    return Wild(net.eval(), lambda: (sound(1, 2, 1024),))


@model("openunmix")
def unmix():
    from openunmix.model import OpenUnmix

    net = OpenUnmix(nb_bins=33, hidden_size=16, nb_layers=2)
    return Wild(net.eval(), lambda: (torch.rand(1, 2, 33, 10),))


@model("snac")
def decoder():
    from snac import SNAC

    net = SNAC(24000, 8, [2, 2], None, 32, [2, 2], None, 64, 4, [2, 1])
    return Wild(net.eval().decode, lambda: ([torch.randint(64, (1, n)) for n in (8, 16)],))
