"""Pictures, and a comparison of a vision-language package with one pass of its source."""

import inspect

import numpy as np
import torch
from PIL import Image

import pippin

SIZES = [{"width": 112, "height": 84}, {"width": 64, "height": 128}]


def picture(width, height, seed=0):
    colors = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(colors).resize((width, height), Image.Resampling.BICUBIC)


def converted(model, processor, folder, **options):
    path = folder / f"{options.get('layout', 'gpu')}.mlpackage"
    pippin.convert(model, processor=processor, path=path, **options)
    return pippin.load_lm(path, backend="portable")


def converted_from_folder(model, processor, folder, **options):
    """The model, its processor, the package's path and the report. The checkpoint is `source`."""
    for each in (model, processor):
        each.save_pretrained(folder / "source")
    path = folder / "saved.mlpackage"
    return model, processor, path, pippin.convert(str(folder / "source"), path=path, **options)


def source_inputs(model, processor, question, images):
    """The prompt, and what transformers alone makes of it."""
    text = question
    if processor.chat_template:
        parts = [*[{"type": "image"}] * len(images), {"type": "text", "text": question}]
        text = processor.apply_chat_template([{"role": "user", "content": parts}])
    takes_types = "mm_token_type_ids" in inspect.signature(model.forward).parameters
    options = {"return_mm_token_type_ids": True} if takes_types else {}
    inputs = processor(text=[text], images=images, return_tensors="pt", **options)
    inputs.pop("labels", None)
    return text, inputs.to(torch.float32)


def step_errors(package, model, processor, images):
    """Each token's relative error, for a prompt with images and then single tokens."""
    text, inputs = source_inputs(model, processor, "What is it?", images)
    tokens, reply = package.encode(text, images), [70, 71, 72, 73]
    assert list(map(int, tokens)) == inputs["input_ids"][0].tolist()
    session = package.session()
    actual = np.concatenate([session.feed(tokens), *(session.feed([x]) for x in reply)])

    following = {"input_ids": reply, "attention_mask": [1] * 4, "mm_token_type_ids": [0] * 4}
    following["token_type_ids"] = [int(model.config.model_type == "paligemma")] * 4
    for name in following.keys() & inputs.keys():
        inputs[name] = torch.cat([inputs[name], torch.tensor([following[name]])], 1)
    with torch.no_grad():
        expected = model(**inputs, use_cache=False).logits[0].numpy()
    # Some models forbid tokens by giving them the least float.
    actual, expected = (each[:, expected.min(0) > -1e4] for each in (actual, expected))
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
