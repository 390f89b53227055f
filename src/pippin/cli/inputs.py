"""The arguments of `pippin run` as a package's inputs: files of numbers, images, text or sound."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from tokenizers import Encoding

from pippin.errors import PippinError
from pippin.generation import Generator
from pippin.generation.text import load_tokenizer, require_text
from pippin.package.language_model import LONGEST_CONTEXT, TOKENIZER_FILE
from pippin.package.metadata import PREVIEW_TYPE
from pippin.package.pipelines import final_suppression
from pippin.package.speech import Audio
from pippin.runtime import LoadedModel, audio, files, texts
from pippin.runtime.model import entry_of
from pippin.runtime.suppression import detections

_log = logging.getLogger(__name__)
# Such an argument is a file, even if it is missing.
_FILE_NAME = re.compile(r"\S*(/\S*|\w\.[a-zA-Z]\w{1,3})|.*\.np[yz]")
_ARRAYS = (".npy", ".npz")


def split_texts(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The texts, which are written out or in .txt files, and the other arguments."""
    written, others = [], []
    for argument in arguments:
        paths = map(os.path.expanduser, (argument, argument.partition("=")[2]))
        if argument.endswith(".txt") and (file := Path(argument).expanduser()).is_file():
            try:
                written.append(file.read_text("utf-8-sig"))
            except UnicodeError:
                raise PippinError(f"{file} is not UTF-8 text. Save it as that.") from None
        elif any(map(os.path.isfile, paths)) or _FILE_NAME.fullmatch(argument):
            others.append(argument)
        else:
            written.append(argument)
    return written, others


@dataclass
class Request:
    """One call of a package."""

    model: LoadedModel
    inputs: dict[str, Any] = field(default_factory=dict)
    texts: list[tuple[str, Encoding]] = field(default_factory=list)
    picture: Image | None = None
    """What the model sees of the first image, to draw on."""

    @classmethod
    def of(
        cls,
        model: LoadedModel,
        written: list[str],
        pair: str | None,
        arguments: list[str],
        may_choose: bool,
    ) -> "Request":
        """With `may_choose`, it is made of the entry point that takes the text or the sound."""
        request = cls(model)
        sounds = [each for each in arguments if not each.lower().endswith(_ARRAYS)]
        if written:
            request._add_texts(written, pair, may_choose)
        elif pair is not None:
            raise PippinError("--pair is a text's second segment. Give the first too.")
        if sounds and (about := Audio.read(model.package)):
            request._add_sound(sounds[0].removeprefix(f"{about.input}="), about, may_choose)
            arguments = [each for each in arguments if each is not sounds[0]]
        free = [x for x in request.model.interface.inputs if x.name not in request.inputs]
        given = files.read_files(arguments, free)
        # A crop would hide the objects, classes or depth at the picture's edges.
        crops = not (
            final_suppression(model.package) or PREVIEW_TYPE in model.package.user_metadata
        )
        request.inputs |= files.fit_images(given, free, crops)
        seen = (request.inputs if crops else given).values()
        request.picture = next((each for each in seen if isinstance(each, Image)), None)
        return request

    def tokens(self, outputs: dict[str, Any]) -> list[list[dict[str, Any]]]:
        """For a token classifier, the labelled tokens of each text."""
        labels, logits = self.model.token_labels, outputs[self.model.interface.outputs[0].name]
        if not labels or logits.shape[-1] != len(labels):
            return []
        pairs = zip(self.texts, logits, strict=False)
        return [texts.labelled(*text, rows, labels) for text, rows in pairs]

    def set_thresholds(self, iou: float | None, confidence: float | None) -> None:
        stage = final_suppression(self.model.package)
        names = (stage.iou_input, stage.confidence_input) if stage else ("", "")
        for name, value in zip(names, (iou, confidence), strict=True):
            if value is not None and not name:
                raise PippinError("This package is not a detector that takes that threshold.")
            self.inputs |= {} if value is None else {name: value}

    def objects(self, outputs: dict[str, Any]) -> list[dict[str, Any]] | None:
        """For a detector, what it found. Boxes are in the picture's pixels, if there is one."""
        if not (stage := final_suppression(self.model.package)):
            return None
        sides, digits = (self.picture.size * 2, 1) if self.picture else ((1,) * 4, 4)
        return [
            {
                "label": label,
                "confidence": round(confidence, 4),
                "box": [round(x * side, digits) for x, side in zip(box, sides, strict=True)],
            }
            for label, confidence, box in detections(stage, outputs)
        ]

    def _add_texts(self, written: list[str], pair: str | None, may_choose: bool) -> None:
        if TOKENIZER_FILE not in self.model.package.attachments:
            raise PippinError("The package has no tokenizer for text. Give token ids in a .npy.")
        self._choose(texts.INPUT_IDS, "text", may_choose)
        for text in written if pair is None else [*written, pair]:
            require_text(text, LONGEST_CONTEXT)
        tokenizer = load_tokenizer(self.model.package.attachments)
        encoded = [tokenizer.encode(text, pair) for text in written]
        if any(each.overflowing for each in encoded):
            _log.warning(f"The text is cut to the model's {max(map(len, encoded))} tokens.")
        self.inputs |= texts.text_inputs(self.model, encoded, tokenizer.padding)
        self.texts = list(zip(written, encoded, strict=True))

    def _add_sound(self, file: str, about: Audio, may_choose: bool) -> None:
        self._choose(about.input, "sound", may_choose)
        variants = self.model.variants_of(about.input)
        lengths = audio.lengths_taken(variants)
        most = lengths[-1].stop - 1
        samples = audio.Recording(file, about.sample_rate).read(0, most + 1)
        if len(samples) > most:
            raise PippinError(
                f"{file} is longer than the {most / about.sample_rate:g} s that the package takes"
                " in one call. Cut it, or for speech use `pippin transcribe`."
            )
        self.inputs[variants[0].name] = audio.padded(samples, lengths)

    def _choose(self, argument: str, kind: str, may_choose: bool) -> None:
        names = dict.fromkeys(map(entry_of, self.model.package.functions)) if may_choose else ()
        entries = [self.model, *map(self.model.entry, names)]
        if not (able := [each for each in entries if each.variants_of(argument)]):
            raise PippinError(f"The function {self.model.functions[0]} takes no {kind}.")
        self.model = able[0]


def text_logits(model: Generator, written: Sequence[str]) -> dict[str, Any]:
    """A language model's logits for a text, and the likeliest tokens to follow it."""
    if len(written) > 1:
        raise PippinError("A language model takes one text. Put it in quotes.")
    if model.start_tokens:
        logits = model.logits(model.start_tokens, source=written[0])
    else:
        require_text(written[0], model.context)
        logits = model.logits(model.text.encode(written[0]))
    shares, tokens = torch.from_numpy(logits[-1]).softmax(-1).topk(min(8, model.vocabulary))
    pieces = [model.text.tokenizer.id_to_token(token) or str(token) for token in tokens.tolist()]
    following = dict(zip(pieces, shares.tolist(), strict=True))
    return {"logits": torch.from_numpy(logits)[None], "next_token": following}
