"""Real checkpoints stay in float16, and are right on real inputs that were not the example.

The pictures come with scikit-image, and espeak-ng makes the speech. A test is skipped without them.
"""

import io
import shutil
import subprocess
import wave

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
import transformers as tf

import pippin
from pippin.checker import neural_engine
from pippin.package.reader import read

pytestmark = [pytest.mark.hub, pytest.mark.sweep]

SENTENCES = (
    "translate English to German: The house is wonderful.",
    "Write a short poem about the sea.",
    "What is 7919 times 15838?",
    "Summarize: the council met on Tuesday, and voted to repair the old bridge before the winter.",
    "Hi!",
    "Is the following review positive or negative? I wanted to love it, but the battery died.",
    "def add(a, b): return a + b  # adds two numbers",
    "Quelle est la capitale de l'Australie ? Réponds en un mot.",
    "Please answer the following question. What is the boiling point of nitrogen?",
    "ERROR 404: page not found!!! Contact the administrator at once.",
    "The quick brown fox jumps over the lazy dog, again and again and again and again.",
    "1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144",
    "Premise: a man is playing a guitar. Hypothesis: a person makes music. Does it follow?",
    "My flight leaves at 6:45 tomorrow, so wake me at four.",
    "Photosynthesis turns light, water and carbon dioxide into sugar and oxygen.",
    "no",
    "Why did the empire fall? Give three reasons, and rank them by importance.",
    "She said, 'Take the second left, then go straight on until you see a red door.'",
    "Preheat the oven to 180 degrees, and grease a round tin.",
    "Shares fell by 3.2% after the company cut its forecast for the year.",
    "Name a word that rhymes with orange, or admit that there is none.",
)
PICTURES = (
    *("astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "horse", "hubble_deep_field"),
    *("moon", "page", "text", "brick", "grass", "gravel", "retina", "clock", "cell", "logo"),
    *("immunohistochemistry", "colorwheel", "checkerboard"),
)
SECONDS, RATE = 5, 16000


def texts(name, length=32):
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    options = {"padding": "max_length", "max_length": length, "truncation": True}
    return [dict(tokenizer(text, return_tensors="pt", **options)) for text in SENTENCES]


def texts_and_answers(name):
    start = tf.AutoConfig.from_pretrained(name).decoder_start_token_id
    calls = texts(name)
    for call, other in zip(calls, calls[::-1], strict=True):
        answer = torch.cat([torch.tensor([[start]]), other["input_ids"][:, :7]], 1)
        call.update(decoder_input_ids=answer, use_cache=False)
    return calls


def pictures(name, side=224):
    data = pytest.importorskip("skimage.data")
    processor = tf.AutoImageProcessor.from_pretrained(name)
    arrays = (np.asarray(getattr(data, each)()) for each in PICTURES)
    images = (PIL.Image.fromarray(array).convert("RGB") for array in arrays)
    fitted = (PIL.ImageOps.fit(image, (side, side)) for image in images)
    options = {"do_resize": side == 224, "return_tensors": "pt"}
    return [{"pixel_values": processor(image, **options).pixel_values} for image in fitted]


def speech(name):
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    extractor, calls = tf.AutoFeatureExtractor.from_pretrained(name), []
    for number, text in enumerate(SENTENCES):
        voice = ["-v", ("en-us", "en-gb+f3", "en+m3")[number % 3]]
        spoken = subprocess.run(["espeak-ng", "--stdout", *voice, text], capture_output=True)
        with wave.open(io.BytesIO(spoken.stdout)) as file:
            samples = np.frombuffer(file.readframes(1 << 24), np.int16) / 32768
            times = np.arange(SECONDS * RATE) * file.getframerate() / RATE
        audio = np.interp(times, np.arange(len(samples)), samples, right=0) * 0.3 ** (number % 4)
        calls.append(dict(extractor(audio, sampling_rate=RATE, return_tensors="pt")))
    return calls


MODELS = {
    "microsoft/resnet-50": (tf.AutoModelForImageClassification, pictures),
    "google/vit-base-patch16-224": (tf.AutoModelForImageClassification, pictures),
    "facebook/dinov2-small": (tf.AutoModel, pictures),
    "google-bert/bert-base-uncased": (tf.AutoModelForMaskedLM, texts),
    "FacebookAI/roberta-base": (tf.AutoModelForMaskedLM, texts),
    "google/flan-t5-small": (tf.AutoModelForSeq2SeqLM, texts_and_answers),
    "google/flan-t5-base": (tf.AutoModelForSeq2SeqLM, texts_and_answers),
    "facebook/bart-large-cnn": (tf.AutoModelForSeq2SeqLM, texts_and_answers),
    "facebook/wav2vec2-base-960h": (tf.AutoModelForCTC, speech),
    "openai/whisper-tiny": (tf.AutoModel, speech),
    "openai/whisper-small": (tf.AutoModel, speech),
    "facebook/detr-resnet-50": (tf.AutoModelForObjectDetection, lambda name: pictures(name, 480)),
}


def answers(model, call):
    """What an app takes: DETR's sure detections, or each tensor but for an encoder's padding."""
    outputs = model(**call)
    if "pred_boxes" in outputs:
        return {"boxes": outputs["pred_boxes"], "scores": outputs["logits"].softmax(-1)[..., :-1]}
    found = {name: value for name, value in outputs.items() if torch.is_tensor(value)}
    if (name := "encoder_last_hidden_state") in found:
        found[name] = found[name][call["attention_mask"].bool()]
    return found


def worst_error(got, expected):
    if "boxes" in expected:
        found = torch.maximum(got["scores"], expected["scores"]).amax(-1) > 0.9
        gaps = [(got[name] - value)[found].abs() for name, value in expected.items()]
        return max((gap.max().item() for gap in gaps if gap.numel()), default=0)
    return max(((got[name] - x).norm() / x.norm()).item() for name, x in expected.items())


def measure(name, path):
    """The report, the size over float16's, the eligible share, and each input's worst error."""
    if "detr" in name:
        pytest.importorskip("timm")
    kind, make_calls = MODELS[name]
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    model = model.get_encoder() if "whisper" in name else model
    example, *others = make_calls(name)
    report = pippin.convert(model, kwargs=example, path=path)
    (eligibility,) = neural_engine(read(path))
    package = pippin.load(path)
    with torch.no_grad():
        errors = [worst_error(answers(package, call), answers(model, call)) for call in others]
    half_size = 2 * sum(weight.numel() for weight in model.parameters())
    return report, report.size_bytes / half_size, eligibility.arithmetic_share, errors


@pytest.mark.parametrize("name", MODELS)
def test_safety_is_not_bought_with_float32(name, path):
    _, size, eligible, errors = measure(name, path)
    assert size <= 1.1
    assert eligible >= 0.9
    assert len(errors) == 20
    assert all(error <= 0.02 for error in errors)
