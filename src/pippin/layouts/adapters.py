"""Puts the functions of a model and of its adapted copies in one package, over shared weights."""

import re
from collections.abc import Collection, Mapping, Sequence

from pippin.errors import PippinError
from pippin.lowering.lowered import LoweredModel
from pippin.lowering.sharing import share_constants
from pippin.package.adapters import AdapterInfo, Adapters
from pippin.package.language_model import EncoderInfo, FunctionInfo, LanguageModel
from pippin.package.media import Media
from pippin.package.names import legal


def function_prefixes(names: Collection[str]) -> dict[str, str]:
    """How each adapter's functions begin."""
    prefixes: dict[str, str] = {}
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][\w .-]{0,63}", name, re.A):
            raise PippinError(
                f"{name!r} cannot name an adapter. Use up to 64 letters, digits, dots and dashes."
            )
        prefix = legal("_".join(re.findall(r"[a-z0-9]+", name.lower())) + "_")
        if prefix in prefixes.values():
            raise PippinError(f"Two adapters' functions would begin {prefix}. Rename {name!r}.")
        prefixes[name] = prefix
    return prefixes


def add_adapters(
    base: Sequence[LoweredModel], adapted: Mapping[str, Sequence[LoweredModel]]
) -> None:
    """Each sequence holds the parts of one model, and all have as many."""
    prefixes = function_prefixes(adapted)
    for number, part in enumerate(base):
        infos = {name: _add(part, own[number], prefixes[name]) for name, own in adapted.items()}
        Adapters(adapters=infos).store(part.shell)
        share_constants(each.function for each in part.functions.values())


def _add(package: LoweredModel, own: LoweredModel, prefix: str) -> AdapterInfo:
    about = LanguageModel.read(own.shell)
    assert about and about.contract

    def moved(name: str) -> str:
        function = own.functions[name]
        if package.functions.setdefault(prefix + name, function) is not function:
            raise PippinError(f"Two functions would be called {prefix}{name}. Rename the adapter.")
        return prefix + name

    infos: list[FunctionInfo | EncoderInfo] = [*about.contract.functions, *about.contract.encoders]
    for info in infos:
        info.name = moved(info.name)
    for tower in media.encoders if (media := Media.read(own.shell)) else ():
        tower.function = moved(tower.function)
    usual, files = package.shell.attachments, own.shell.attachments
    folder = f"adapters/{prefix.strip('_')}"
    differing = [file for file in files if files[file] != usual.get(file)]
    lacking = [file for file in usual if file.startswith("tokenizer/") and file not in files]
    places = {file: f"{folder}/{file}" for file in differing}
    package.shell.attachments = usual | {place: files[file] for file, place in places.items()}
    return AdapterInfo(
        language_model=about, media=media, attachments=dict.fromkeys(lacking) | places
    )
