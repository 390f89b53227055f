"""A tiny model of each type in transformers' image-text-to-text mapping, with its own processor."""

import inspect
import re
from collections import Counter

import tokenizers
import torch
import transformers as tf
from PIL import Image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from pippin.generation.processor import Processor
from tests.support import causal_types
from tests.support.vision_settings import SETTINGS, Settings
from tests.support.zoo import randomize

TYPES = sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
VOCABULARY = 400
SIZES = {
    r"mlp_dim|.*ffn_size": 48,
    r".*(projection|output|projector_input|projection_hidden)_dim": 32,
    r"(output|base|latent)_channels": 32,
    r"codebook_size|num_embeddings": 16,
    r"num_res_blocks|resampler_depth": 1,
    r"depth": 2,
}
LAYER_LISTS = r"deepstack_visual_indexes|fullatt_block_indexes|global_attn_indexes"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'IMAGE ' }}{% endfor %}. {% endfor %}assistant:"
)
TEMPLATE_PARTS = re.compile(r"else '(.*?)'")
# The names that a configuration has for its processor's tokens.
ALIASES = {"vision_start": "vision_bos", "im_start": "image_start", "im_end": "image_end"}


def tiny_pair(model_type, **changes):
    """The model and its processor. `changes` are to the model's configuration."""
    own = SETTINGS.get(model_type, Settings())
    settings = _merged(_tiny_config(model_type, own), changes)
    processor = _processor(own.kin or model_type, own, settings.get("vision_config") or {})
    settings |= _token_ids(settings, processor)
    config = tf.AutoConfig.for_model(model_type, **settings)
    make = tf.AutoModelForImageTextToText.from_config
    with torch.device("meta"):
        assert make(config).num_parameters() < 3e7, "not tiny"
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = make(config, attn_implementation="eager", dtype=torch.float32).eval()
        randomize(model, {})
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    return model, processor


def _tiny_config(model_type, own):
    optional = {"vision_config": {}} if model_type.startswith("gemma4") else {}
    settings = _shrunk(tf.AutoConfig.for_model(model_type, **optional).to_dict())
    if text := settings.get("text_config"):
        text = _merged(text, causal_types.SETTINGS.get(text["model_type"], {}))
        model_class = getattr(tf, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[model_type])
        rope = text.get("rope_parameters") or {}
        if "mrope_section" in _source_of(model_class) and "rope_theta" in rope:
            whole = {"partial_rotary_factor": 1.0}
            text |= {"rope_parameters": rope | whole | {"mrope_section": [2, 1, 1]}}
            text |= whole if "partial_rotary_factor" in text else {}
        settings["text_config"] = _merged(text, own.text)
    del settings["model_type"]
    return _merged(settings, own.config | ({"vision_config": own.vision} if own.vision else {}))


def _processor(model_type, own, vision):
    name = own.processor.get("processor_class") or PROCESSOR_MAPPING_NAMES[model_type]
    image = {
        "image_processor_type": max(IMAGE_PROCESSOR_MAPPING_NAMES[model_type].values(), key=bool)
    }
    for ours, theirs in (("merge_size", "spatial_merge_size"), ("patch_size", "patch_size")):
        image |= {ours: vision[theirs]} if isinstance(vision.get(theirs), int) else {}
    settings = {"processor_class": name, "image_processor": image | own.image} | own.processor
    processor = Processor(settings, _tokenizer(_source_of(getattr(tf, name)))).inner
    marker = getattr(processor, "image_token", "") if own.marker is None else own.marker
    processor.chat_template = TEMPLATE.replace("IMAGE", str(marker)) if marker else None
    return processor


def _source_of(kind):
    return inspect.getsource(inspect.getmodule(kind))


def _tokenizer(source):
    """Bytes, and each special token that a processor's source mentions."""
    found = re.findall(r"tokenizer\.(?!add_|convert|num_)(\w+_token)\b", source)
    found += re.findall(r"tokenizer, \"(bo[ai]_token|eo[ai]_token|audio_token)", source)
    named = {
        name: f"<{name}>"
        for name in sorted({*found, "bos_token", "eos_token", "pad_token", "unk_token"})
    }
    named |= {"image_token": "<image>"} if "image_token" in named else {}
    if "image_token.content" in source:  # BLIP-2's makes its own.
        del named["image_token"]
    literal = re.findall(r"<[\w|/-]+>|\[[A-Z_]+\]|\]<\]\w[\w ]+\[>\[", source)
    # Fuyu's are ordinary words, after a space that its processor drops.
    words = sorted(set(re.findall(r"\"(\|[A-Z]+\|)\"", source)))
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *words]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(each, -1.0) for each in pieces], 0))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(bool(words), use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([*named.values(), *sorted(set(literal))])
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, **named)


def _token_ids(settings, processor):
    """The configuration's special tokens, as the tokenizer numbers them."""
    tokenizer, ids = processor.tokenizer, {}
    prompt = processor.chat_template and TEMPLATE_PARTS.search(processor.chat_template)[1]
    made = processor(
        text=[prompt or "?"], images=[Image.new("RGB", (112, 84))], return_tensors="pt"
    )
    image, second, *_ = dict(Counter([*made["input_ids"][0].tolist(), 0]).most_common())
    for name in settings:
        if re.fullmatch(r"image_(token|patch)_(id|index)", name):
            ids[name] = image
        elif name == "image_low_res_id":
            ids[name] = second
        elif stem := re.fullmatch(r"(\w+?)_token_(id|index)|(im_\w+)_id", name):
            names = [f"{each}_token" for each in (stem[1], ALIASES.get(stem[1] or stem[3]))]
            tokens = (getattr(x, name, None) for name in names for x in (processor, tokenizer))
            ids[name] = tokenizer.get_vocab().get(
                str(next(filter(None, tokens), "")), VOCABULARY - 1
            )
    if "visual_indicator_token_ids" in settings:
        marks = [f"<IMG_{each}>" for each in ("START", "GRID", "COL", "ROW", "END")]
        ids["visual_indicator_token_ids"] = tokenizer.convert_tokens_to_ids(marks)
    if "vocabulary_map" in settings:
        ids["vocabulary_map"] = settings["vocabulary_map"] | {"<image>": image}
    return ids


def _shrunk(settings):
    """What `causal_types` does, and the same for the parts that see."""
    small = settings | causal_types._shrunk(settings)
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith("_config") and name != "per_layer_config":
            small[name] = _shrunk(value)
        elif name == "is_decoder":
            small[name] = value
        elif re.fullmatch(LAYER_LISTS, name) and value:
            small[name] = [0, 1] if "deepstack" in name else [1]
        elif name in ("vocab_size", "unpadded_vocab_size"):
            small[name] = VOCABULARY
        elif type(value) is int and (found := [p for p in SIZES if re.fullmatch(p, name)]):
            small[name] = min(value, SIZES[found[0]])
    return small


def _merged(settings, changes):
    both = {
        k: _merged(settings[k], v)
        for k, v in changes.items()
        if isinstance(v, dict) and isinstance(settings.get(k), dict)
    }
    return settings | changes | both
