import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import pippin
from pippin.runtime import files

RAMP = np.tile(np.arange(8, 256, 16, dtype=np.uint8), (16, 1))


@pytest.fixture(scope="module", params=["RGB", "GRAYSCALE"])
def package(request, tmp_path_factory):
    image = pippin.Image(scale=1, color=request.param)
    example = torch.rand(1, image.channels, 16, 16)
    path = tmp_path_factory.mktemp("images") / "relu"
    report = pippin.convert(torch.nn.ReLU().eval(), (example,), path=path, images={"input": image})
    return pippin.load(report.path)


def from_file(package, file):
    return package.run(files.read_inputs([str(file)], package.interface.inputs))["output"][0, 0]


def ink(level, channels):
    """The ramp as one ink that fades into transparency."""
    coverage = RAMP if level else 255 - RAMP
    return Image.fromarray(np.dstack([np.full_like(RAMP, level)] * channels + [coverage]))


PICTURES = {
    "black ink.png": ink(0, 3),
    "white ink.png": ink(255, 3),
    "gray and alpha.png": ink(0, 1),
    "palette with alpha.png": ink(0, 3).quantize(),
    "palette.gif": Image.fromarray(RAMP).convert("RGB").quantize(),
    "cmyk.tiff": Image.fromarray(RAMP).convert("CMYK"),
    "float.tiff": Image.fromarray(RAMP / np.float32(255)),
    "int32.tiff": Image.fromarray(RAMP.astype(np.int32)),
    **{f"deep.{kind}": Image.fromarray(RAMP * np.uint16(257)) for kind in ("png", "pgm", "tiff")},
}


@pytest.mark.parametrize("name", PICTURES)
def test_a_picture_reads_alike_however_it_was_saved(package, tmp_path, name):
    # Pillow's palette holds only 8 levels of alpha.
    most = 16 if name.startswith("palette with") else 0
    PICTURES[name].save(file := tmp_path / name)
    np.testing.assert_allclose(from_file(package, file), RAMP, atol=most)
    with Image.open(file) as opened:
        np.testing.assert_allclose(package.run({"input": opened})["output"][0, 0], RAMP, atol=most)
    PICTURES[name].resize((16, 32), Image.Resampling.NEAREST).save(file)
    np.testing.assert_allclose(from_file(package, file), RAMP, atol=most)


@pytest.mark.parametrize("kind", ["png", "tiff"])
def test_a_file_is_turned_upright(package, tmp_path, kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(RAMP)).save(file := tmp_path / f"turned.{kind}", exif=exif)
    np.testing.assert_array_equal(from_file(package, file), RAMP)


@pytest.mark.parametrize("levels", [RAMP / 100, RAMP * 100.0, RAMP - 99.0, RAMP * np.nan])
def test_levels_with_no_known_white_are_refused(package, tmp_path, levels):
    Image.fromarray(levels.astype(np.float32)).save(file := tmp_path / "depth.tiff")
    with pytest.raises(pippin.PippinError, match="which is white"):
        from_file(package, file)
