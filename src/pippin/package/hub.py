"""Packages on the Hub, named `owner/name`, then `@revision` and `/path` if need be."""

import glob
import re
from pathlib import Path, PurePosixPath
from typing import Any

from pippin.errors import PippinError
from pippin.package import layout
from pippin.package.layout import DATA, MANIFEST, SUFFIX, PathLike

_ID = re.compile(
    r"(?P<repo>(?P<owner>\w[\w-]*)/\w[\w.-]*)(@(?P<revision>[^/]+))?(/(?P<inside>.*))?", re.ASCII
)


class Unreachable(PippinError):
    """The Hub did not say whether it has a file."""


def local(path: PathLike) -> PathLike:
    """The path itself, or for a Hub id the package in the Hub's cache, downloaded if need be."""
    given = layout.expand(path)
    found = _ID.fullmatch(given.as_posix())
    # What starts in a folder here, or is named like a package, is a path, even if mistyped.
    if not found or Path(found["owner"]).exists() or found["repo"].endswith((SUFFIX, ".mlmodel")):
        return path
    repo, inside = found["repo"], PurePosixPath(found["inside"] or "")
    snapshot = _download(repo, found["revision"], [MANIFEST, f"*/{MANIFEST}"])
    packages = [file.parent.relative_to(snapshot) for file in snapshot.rglob(MANIFEST)]
    models = sorted({PurePosixPath(_whole(package).as_posix()) for package in packages})
    wanted = [x for x in models if x.is_relative_to(inside) or str(x) == f"{inside}{SUFFIX}"]
    if not models:
        raise PippinError(f"{repo} holds no {SUFFIX}. Make one with `pippin convert {repo}`.")
    if len(wanted) != 1:
        names = ", ".join(f"{repo}/{each}" for each in wanted or models)
        raise PippinError(f"{given} is not one package. Give one of these: {names}.")
    (chosen,) = wanted
    own = [each.as_posix() for each in packages if _whole(each) == Path(chosen)]
    return _download(repo, snapshot.name, list(map(_contents, own))) / chosen


def complete(package: Path) -> None:
    """Downloads the files that a package in the Hub's cache lacks. Others are left as they are."""
    for snapshot in package.parents:
        if snapshot.parent.name == "snapshots":
            kind, _, repo = (cached := snapshot.parents[1]).name.partition("--")
            if kind == "models":
                files = [_contents(package.relative_to(snapshot).as_posix())]
                _download(repo.replace("--", "/"), snapshot.name, files, cache_dir=cached.parent)


def explain_error(hub_id: str, what: str, error: Exception) -> PippinError:
    from huggingface_hub import errors, is_offline_mode

    if isinstance(error, errors.GatedRepoError):
        return PippinError(
            f"{hub_id} is a gated model. Accept its terms on its Hugging Face page, then log in"
            " with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return PippinError(
            f"{hub_id} is neither a folder nor a model on the Hugging Face Hub. Check the"
            " spelling; for a private model, log in with `hf auth login`."
        )
    return (PippinError if is_offline_mode() else Unreachable)(
        f"Cannot get {what} of {hub_id} from the Hugging Face Hub. Check the name, your access and"
        " the connection, or give a folder; HF_HUB_OFFLINE=1 makes do with the files in the cache."
        f" ({error.__cause__ or error})"
    )


def _whole(package: Path) -> Path:
    """The folder of parts that a package belongs to, or else itself."""
    return package.parent if re.fullmatch(rf"part\d+{re.escape(SUFFIX)}", package.name) else package


def _contents(package: str) -> str:
    return str(PurePosixPath(glob.escape(package), DATA, "*"))


def _download(repo: str, revision: str | None, patterns: list[str], **options: Any) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns, **options))
    except (OSError, errors.HFValidationError) as error:
        raise explain_error(repo, "the package", error) from None
