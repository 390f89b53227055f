"""The options of `convert`, each declared once, for Python and the command alike.

Nothing heavy is imported here, since `pippin --help` reads it.
"""

# ruff: noqa: RUF009

import inspect
import json
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from pippin.errors import PippinError

Precision = Literal["auto", "float16", "float32"]
TargetName = Literal["ios17", "ios18", "ios26"]
Layout = Literal["gpu", "swift", "ane", "whisperkit", "whisper.cpp"]
SizeChoices = Mapping[str, Sequence[int]] | Sequence[Mapping[str, int]]
Labels = Sequence[str] | Sequence[int] | Mapping[int, str]
Preview = Literal["segmentation", "depth"]
BoxFormat = Literal["cxcywh", "xyxy", "xywh"]

Function = TypeVar("Function", bound=Callable[..., Any])


class Flag(NamedTuple):
    """How the command takes an option, where that is not as Python does."""

    type: Any = None
    metavar: str | None = None
    parse: Callable[[Any], Any] | None = None
    """From what was typed to what Python takes."""
    aliases: tuple[str, ...] = ()


def option(default: Any, help: str, flag: Flag | None = Flag(), python: str = "") -> Any:  # noqa: B008
    """With no `flag` it is for Python only. `python` is help that the command leaves out."""
    return field(default=default, metadata={"help": help, "flag": flag, "python": python})


def _parse_sizes(given: list[str]) -> dict[str, list[int]]:
    sizes: dict[str, list[int]] = {}
    for item in given:
        name, _, values = item.partition("=")
        try:
            sizes.setdefault(name.strip(), []).extend(map(int, values.split(",")))
        except ValueError:
            raise PippinError(f"--sizes takes NAME=16,32, and was given {item!r}.") from None
    return sizes


def _parse_names(given: list[str]) -> dict[str, str]:
    pairs = (item.partition("=") for items in given for item in items.split(","))
    return {old.strip(): (new or old).strip() for old, _, new in pairs}


def _pairs_flag(name: str, form: str, *aliases: str) -> Flag:
    def parse(given: list[str]) -> dict[str, str]:
        if wrong := [item for item in given if "=" not in item]:
            raise PippinError(f"{name} takes {form}, and was given {wrong[0]!r}.")
        if len(pairs := dict(item.split("=", 1) for item in given)) < len(given):
            raise PippinError(f"{name} was given one {form.partition('=')[0]} twice.")
        return pairs

    return Flag(list[str], form, parse, aliases)


def _parse_images(given: list[str]) -> dict[str, dict[str, Any]]:
    images: dict[str, dict[str, Any]] = {}
    for item in given:
        name, *settings = item.split(":")
        images[name] = {}
        for key, _, value in (each.partition("=") for each in settings):
            try:
                is_text = key not in ("scale", "bias", "mean", "std")
                numbers = [] if is_text else [float(Fraction(x)) for x in value.split(",")]
            except (ValueError, ZeroDivisionError):
                raise PippinError(f"--image takes numbers for {key}, and not {value!r}.") from None
            images[name][key] = numbers or value
    return images


def _read_labels(path: Path) -> Labels:
    try:
        text = path.expanduser().read_text("utf-8-sig")
        if path.suffix == ".json":
            return json.loads(text)
    except ValueError as error:
        raise PippinError(f"Cannot read the labels in {path}: {error}.") from None
    return [line.strip() for line in text.strip().splitlines()]


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    """A field here is a keyword of `convert`, a line of its help, and a flag of the command."""

    dynamic_shapes: Any = option(
        None, "The flexible sizes, as `torch.export.export` takes them.", flag=None
    )
    shapes: Sequence[str] | None = option(
        None,
        "An input's shape, in place of an example: 1,3,224,224 or ids=1,1..512:int64. Several for"
        " one input list its sizes.",
        Flag(list[str], "[NAME=]SHAPE", aliases=("--shape",)),
    )
    sizes: SizeChoices | None = option(
        None,
        "The values of each flexible size, by name.",
        Flag(list[str], "NAME=16,32", _parse_sizes),
        python="Lists to combine, or a list of combinations.",
    )
    precision: Precision = option("auto", "auto is float16 wherever that is safe.")
    target: TargetName = option("ios18", "The oldest OS that must load the package.")
    fallback: bool | None = option(
        None,
        "Run on the CPU what Core ML cannot. The default only for a path that ends in .pte, which"
        " gets an ExecuTorch program.",
    )
    verify: bool = option(True, "Run the saved package against PyTorch.")
    samples: Any = option(
        None,
        "More texts, or inputs of real calls, to verify with.",
        Flag(list[Path], "FILE", aliases=("--sample",)),
        python="In the forms that `calibration` takes.",
    )
    tolerance: float | None = option(
        None,
        "The relative error allowed, by default 0.01; for a language model the mean KL divergence,"
        " by default 0.005. If it is given, a compressed package is held to it too.",
    )
    report: Path | str | None = option(
        None,
        "An HTML file in which to chart each layer. A failed verification writes it too.",
        Flag(Path | None, "FILE"),
    )
    compress: Any = option(
        None,
        "int8, int4, palette4, palette6, palette8 or w8a8; also palette2, palette3, float16 and"
        " sparse.",
        Flag(str, "FORMAT"),
        python="Or a `Compression`, for rules and more.",
    )
    max_size: int | str | None = option(
        None,
        "The most that the package may take, such as 80MB. Formats are chosen to fit.",
        Flag(str, "SIZE"),
    )
    calibration: Any = option(
        None,
        "For compression: texts for a language model, or the inputs of some calls.",
        Flag(list[Path], "FILE"),
    )
    layout: Layout | None = option(
        None,
        "For any model, ane; for a language model also gpu (its default) or swift; for Whisper"
        " also whisperkit or whisper.cpp.",
    )
    context: int | None = option(
        None, "The most tokens that its cache holds. By default 2048, or the model's own limit."
    )
    parts: int | None = option(
        None, "Into how many parts to cut the ane layout. By default, as few as fit."
    )
    tokenizer: Any = option(
        None,
        "The Hub id or folder of a tokenizer, if not the checkpoint's own.",
        Flag(str),
        python="Or a tokenizer.",
    )
    processor: Any = option(
        None,
        "The Hub id or folder of the processor of images or sound, if not the checkpoint's own.",
        Flag(str),
        python="Or a processor.",
    )
    text_only: bool | None = option(None, "Leave out a language model's image or audio encoder.")
    adapters: Mapping[str, Any] | None = option(
        None,
        "The folders or Hub ids of peft adapters to keep over one copy of the weights, by name.",
        _pairs_flag("--adapter", "NAME=SOURCE", "--adapter"),
        python="Or `PeftModel`s.",
    )
    inputs: Mapping[str, str] | None = option(
        None, "New names for inputs.", Flag(list[str], "OLD=NEW", _parse_names)
    )
    outputs: Mapping[str, str] | Sequence[str] | None = option(
        None,
        "The outputs to keep, in order, with any new names.",
        Flag(list[str], "OLD[=NEW]", _parse_names),
    )
    images: Mapping[str, Any] | None = option(
        None,
        "The inputs and outputs that an app sees as images. The command takes x, x:imagenet,"
        " x:mean=0.5:std=0.5, x:scale=2/255:bias=-1 or mask:color=GRAYSCALE.",
        Flag(list[str], "NAME[:SETTING]", _parse_images, ("--image",)),
        python="In Python, an `Image` by name.",
    )
    labels: Labels | None = option(
        None,
        "The classes of a classifier, a segmenter or a detector. The command takes a file with one"
        " on each line, or JSON.",
        Flag(Path, "FILE", _read_labels),
    )
    detector: Any = option(
        None,
        "End in suppression, so that Vision gives recognized objects.",
        Flag(bool),
        python="True for a model of transformers, torchvision or Ultralytics; else a `Detector`.",
    )
    preview: Preview | None = option(None, "What Xcode previews the model as.")
    metadata: Mapping[str, Any] | None = option(
        None, "More metadata, which an app can read.", _pairs_flag("--metadata", "KEY=VALUE")
    )
    author: str = option("", "Shown in Xcode.")
    license: str = option("", "Shown in Xcode.")
    description: str = option("", "Shown in Xcode.")
    version: str = option("", "Shown in Xcode.")
    trust_remote_code: bool = option(False, "Run a checkpoint's own Python code.")
    allow_pickle: bool = option(False, "Load pickled weights, which can run code.")


OPTIONS: dict[str, Field[Any]] = {each.name: each for each in fields(ConvertOptions)}


def signature_with(function: Callable[..., Any], types: Mapping[str, Any]) -> inspect.Signature:
    """The function's signature, with options of these types in place of its `**options`."""
    signature = inspect.signature(function)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    keyword = inspect.Parameter.KEYWORD_ONLY
    added = [
        inspect.Parameter(name, keyword, default=OPTIONS[name].default, annotation=annotation)
        for name, annotation in types.items()
    ]
    last = [each for each in own if each.kind is keyword and each.default is not each.empty]
    return signature.replace(parameters=[*(x for x in own if x not in last), *added, *last])


def takes_options(function: Function) -> Function:
    """Shows every option in a function's signature, and at `{options}` in its docstring."""
    types = {name: each.type for name, each in OPTIONS.items()}
    function.__signature__ = signature_with(function, types)  # type: ignore[attr-defined]
    lines = (
        textwrap.fill(
            "{}: {help} {python}".format(name, **each.metadata),
            96,
            initial_indent=" " * 4,
            subsequent_indent=" " * 8,
        )
        for name, each in OPTIONS.items()
    )
    function.__doc__ = (inspect.getdoc(function) or "").replace("    {options}", "\n".join(lines))
    return function
