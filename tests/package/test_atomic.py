import errno
import itertools
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pippin import PippinError
from pippin.package import atomic, layout
from pippin.package.atomic import output_path, staged
from pippin.package.reader import read
from pippin.package.writer import write
from tests.package import models
from tests.package.models import files


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mlpackage"


@pytest.fixture(params=["swap", "two renames"])
def either_way(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(atomic, "_exchange", lambda *_: False)


def save(fill, path, sources=()):
    with staged(path, sources) as new:
        write(models.linear(fill), new)


def fill_of(path):
    """Which package is there. Its files must all belong together."""
    model = read(path)
    (fill,) = {float(model.version), float(model.attachments["fill"])}
    assert (model.constants()[0].array() == fill).all()
    return fill


def names(folder):
    return [entry.name for entry in folder.iterdir()]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("m", "m.mlpackage"),
        ("out/m.mlpackage/", "out/m.mlpackage"),
        ("llama-3.2", "llama-3.2.mlpackage"),
        ("~/é b", "/home/someone/é b.mlpackage"),
        ("~draft", "~draft.mlpackage"),
    ],
)
def test_output_path(given, expected, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    assert output_path(given) == Path(expected)


@pytest.mark.parametrize("given", ["", ".", "..", "m.mlmodel", "m.pte"])
def test_output_paths_that_name_no_package(given):
    with pytest.raises(PippinError, match=r"\.mlpackage"):
        output_path(given)


def test_replacing_keeps_a_loaded_model_whole(path, either_way):
    save(1, path)
    (path / ".DS_Store").touch()
    loaded = read(path)
    save(2, path)
    assert (fill_of(path), loaded.constants()[0].array().max()) == (2, 1)
    assert names(path.parent) == [path.name]


def test_a_package_and_a_folder_of_parts_replace_each_other(path, either_way):
    save(1, path)
    with staged(path) as new:
        for number in (1, 2):
            write(models.linear(number), layout.part_path(new, number))
    assert list(map(fill_of, layout.packages_at(path))) == [1, 2]
    save(3, path)
    assert list(map(fill_of, layout.packages_at(path))) == [3]


def test_an_executorch_program(tmp_path):
    path = tmp_path / "new folder" / "model.pte"
    for content in (b"\0\0\0\0ET12 old", b"\0\0\0\0ET12 new"):
        with staged(path) as new:
            new.write_bytes(content)
    assert files(path.parent) == {"model.pte": content}
    path.write_text("my thesis")
    with pytest.raises(PippinError, match="left alone"), staged(path):
        pass


def test_a_link_is_followed(path, tmp_path):
    save(1, tmp_path / "real.mlpackage")
    path.symlink_to(tmp_path / "real.mlpackage")
    save(2, path)
    assert path.is_symlink()
    assert fill_of(tmp_path / "real.mlpackage") == 2


@pytest.mark.parametrize("name", ["Manifest.json", models.SPEC, models.WEIGHTS])
def test_a_damaged_package_can_be_replaced(name, path):
    save(1, path)
    (path / name).write_bytes(b"")
    save(2, path)
    assert fill_of(path) == 2


@pytest.mark.parametrize(
    "held", [["."], ["notes.txt"], ["Data/rows.csv"], ["Manifest.json", "Data/rows.csv"]]
)
def test_anything_else_is_left_alone(held, path):
    for name in held:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text("{}")
    before = files(path.parent)
    with pytest.raises(PippinError, match="left alone"), staged(path):
        raise AssertionError("the work began")
    assert files(path.parent) == before


@pytest.mark.parametrize(
    "name",
    [
        "Data/notes.txt",
        "Data/pippin/notes.txt",
        "Data/com.apple.CoreML/old.mlmodel",
        "Data/com.apple.CoreML/weights/weight",
        "Data/com.apple.CoreML/weights/backup.bin",
    ],
)
@pytest.mark.parametrize("is_part", [False, True])
def test_a_file_of_the_users_inside_a_package_is_left_alone(name, is_part, path):
    package = layout.part_path(path, 1) if is_part else path
    save(1, package)
    (package / name).write_text("mine")
    with pytest.raises(PippinError, match=f"{name}.*left alone"):
        save(2, path)
    assert (package / name).read_text() == "mine"


def test_packages_that_are_not_the_parts_of_one_are_left_alone(path):
    for name in ("encoder", "decoder"):
        save(1, path / f"{name}.mlpackage")
    with pytest.raises(PippinError, match="left alone"):
        save(2, path)
    assert fill_of(path / "encoder.mlpackage") == 1


def test_weights_under_another_name_are_part_of_the_package(path):
    save(1, path)
    (path / models.WEIGHTS).rename((path / models.WEIGHTS).with_name("0-part.bin"))
    spec = path / models.SPEC
    spec.write_bytes(spec.read_bytes().replace(b"weight.bin", b"0-part.bin"))
    assert fill_of(path) == 1
    save(2, path)
    assert fill_of(path) == 2


def test_what_appears_during_the_work_is_left_alone(path):
    save(1, path)
    with pytest.raises(PippinError, match="left alone"), staged(path) as new:
        write(models.linear(2), new)
        (path / "notes.txt").write_text("mine")
    assert (fill_of(path), (path / "notes.txt").read_text()) == (1, "mine")


def test_a_source_is_never_replaced(path, tmp_path):
    save(1, path)
    (tmp_path / "alias").symlink_to(path)
    for source in (path, tmp_path / "alias", path / models.SPEC):
        with pytest.raises(PippinError, match="replace the source"):
            save(2, path, [source])
    with pytest.raises(PippinError, match="inside the package"):
        save(2, path / "Data" / "inner.mlpackage")
    save(3, path, [tmp_path, "someone/hub-id"])
    assert fill_of(path) == 3


def test_a_file_in_the_place_of_a_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(PippinError, match="file is a file"):
        save(1, tmp_path / "file" / "model.mlpackage")


@pytest.mark.parametrize("room", [0, 200, 400])
def test_a_write_that_finds_no_room(room, path):
    save(1, path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(PippinError, match="Free some space"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            save(2, path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (fill_of(path), names(path.parent)) == (1, [path.name])


def test_a_full_disk_that_shows_only_on_syncing(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save(1, path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(PippinError, match="Free some space"):
        save(2, path)
    assert (fill_of(path), names(path.parent)) == (1, [path.name])


def test_writers_and_readers_at_once(path):
    save(0, path)
    with ThreadPoolExecutor(4) as pool:
        writes = [pool.submit(save, fill, path) for fill in range(1, 40)]
        while not all(each.done() for each in writes):
            fill_of(path)
    assert [each.result() for each in writes] == [None] * 39
    assert names(path.parent) == [path.name]


def test_a_writer_leaves_the_stage_of_a_live_one(path, either_way):
    with staged(path) as new:
        write(models.linear(1), new)
        save(2, path)
    assert (fill_of(path), names(path.parent)) == (1, [path.name])


def save_until_signalled(fill, path, step, number):
    """Save in a child process that signals itself at its `step`th call on a file."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    steps = itertools.count()
    # A shell's background jobs start with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def count(event, _):
        if event.startswith(("open", "os.", "shutil.", "ctypes.")) and next(steps) == step:
            signal.raise_signal(number)

    try:
        sys.addaudithook(count)
        save(fill, path)
        os._exit(0)
    finally:
        os._exit(1)


def stop_at_every_step(folder, number, can_swap):
    path, seen = Path(folder, "model.mlpackage"), set()
    if not can_swap:
        atomic._exchange = lambda *_: False
    for step in itertools.count():
        save(1, path)
        assert names(path.parent) == [path.name], "the next writer clears up"
        if save_until_signalled(2, path, step, number):
            break
        if not can_swap and number == signal.SIGKILL:
            atomic._clear_abandoned(path.parent)
        seen.add(fill_of(path))
        for stage in path.parent.glob(".pippin-*"):
            if set(names(stage)) <= {"lock"}:
                os.utime(stage, (0, 0))
    assert seen == {1, 2}


@pytest.mark.parametrize("can_swap", [True, False])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["kill", "Ctrl-C"])
def test_stopping_at_any_step_leaves_the_old_package_or_the_new(number, can_swap, tmp_path):
    # In a fresh process, because forking one that holds PyTorch is slow.
    call = f"stop_at_every_step({str(tmp_path)!r}, {number:d}, {can_swap})"
    script = f"from tests.package.test_atomic import stop_at_every_step; {call}"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)
