import av
import numpy as np
import pytest
import torch
from PIL import Image

from pippin import PippinError
from pippin.runtime.audio import Recording, read_audio
from tests.support.sound import RATE, tone, write_sound


def assert_is_tone(samples, seconds, level=0.5):
    assert samples.dtype == np.float32
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.15)
    middle = samples[RATE // 4 : 3 * RATE // 4]
    assert np.abs(np.fft.rfft(middle)).argmax() * 2 == 440
    assert middle.std() * 2**0.5 == pytest.approx(level, rel=0.07)


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("a.wav", "pcm_s16le", 16_000, "mono"),
        ("a.wav", "pcm_u8", 8_000, "mono"),
        ("a.wav", "pcm_s24le", 96_000, "5.1"),
        ("a.wav", "pcm_f32le", 44_100, "hexadecagonal"),
        ("a.m4a", "aac", 44_100, "stereo"),
        ("a.m4a", "alac", 48_000, "stereo"),
        ("a.mp3", "mp3", 22_050, "stereo"),
        ("a.flac", "flac", 32_000, "7.1"),
        ("a.ogg", "libopus", 48_000, "mono"),
        ("a.caf", "pcm_s16be", 11_025, "mono"),
        ("10:30 é.webm", "libopus", 48_000, "stereo"),
    ],
)
def test_any_format_rate_and_channels(tmp_path, name, codec, rate, layout):
    samples = tone(1, rate)[:, None].repeat(av.AudioLayout(layout).nb_channels, 1)
    assert_is_tone(read_audio(write_sound(tmp_path / name, samples, rate, codec, layout)), 1)


def test_a_file_at_the_rate_is_read_exactly(tmp_path):
    file = write_sound(tmp_path / "a.wav", tone(1), codec="pcm_f32le")
    np.testing.assert_array_equal(read_audio(str(file)), tone(1))


def test_channels_are_averaged(tmp_path):
    samples = np.stack([0 * tone(1), tone(1)], 1)
    assert_is_tone(read_audio(write_sound(tmp_path / "a.wav", samples, layout="stereo")), 1, 0.25)


def test_the_sound_of_a_video(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        video, audio = container.add_stream("mpeg4", 1), container.add_stream("aac", RATE)
        frame = av.AudioFrame.from_ndarray(tone(1)[None].repeat(2, 0), "fltp", "stereo")
        frame.sample_rate = RATE
        for stream, content in ((video, av.VideoFrame(640, 480)), (audio, frame)):
            container.mux([*stream.encode(content), *stream.encode(None)])
    assert_is_tone(read_audio(tmp_path / "a.mp4"), 1)


def test_joined_files_that_change_rate_and_channels(tmp_path):
    first = write_sound(tmp_path / "a.mp3", tone(1, 44_100), 44_100, "mp3")
    second = write_sound(tmp_path / "b.mp3", tone(1, 32_000).repeat(2), 32_000, "mp3", "stereo")
    first.write_bytes(first.read_bytes() + second.read_bytes())
    samples = read_audio(first)
    assert_is_tone(samples, 2)
    assert_is_tone(samples[-RATE:], 1)


def test_tags_need_not_be_utf8(tmp_path):
    file = write_sound(tmp_path / "a.wav", tone(1), title="cafe")
    file.write_bytes(file.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert_is_tone(read_audio(file), 1)


def test_a_long_file_is_read_a_window_at_a_time(tmp_path):
    file = write_sound(tmp_path / "a.flac", tone(20, 44_100), 44_100, "flac")
    whole, recording = read_audio(file), Recording(file, RATE)
    for start in (0, 100, 100, 50_000, len(whole) - 10, len(whole) + 10):
        np.testing.assert_array_equal(recording.read(start, RATE), whole[start : start + RATE])
        assert recording.length == pytest.approx(len(whole), abs=1)


@pytest.mark.parametrize(
    "given",
    [
        tone(1).astype(np.float64),
        tone(1).tolist(),
        torch.tensor(tone(1))[None],
        np.stack([tone(1)] * 2, 1),
        (tone(1) * 2**15).astype(np.int16),
    ],
)
def test_samples(given):
    np.testing.assert_allclose(read_audio(given), tone(1), atol=2**-15)


@pytest.mark.parametrize("given", [[], [np.nan], [1, 2], np.zeros((80, 3000)), None, [[0.0], []]])
def test_bad_samples(given):
    with pytest.raises(PippinError, match="Give"):
        read_audio(given)


def test_bad_files(tmp_path):
    (tmp_path / "empty.mp3").touch()
    (tmp_path / "text.m4a").write_text("no sound here")
    Image.new("RGB", (4, 4)).save(tmp_path / "picture.png")
    write_sound(tmp_path / "nan.wav", tone(1) * np.nan, codec="pcm_f32le")
    whole = write_sound(tmp_path / "header.wav", tone(1))
    whole.write_bytes(whole.read_bytes()[: -2 * RATE])
    for path in (*tmp_path.iterdir(), tmp_path / "absent.wav", tmp_path):
        with pytest.raises(PippinError, match=r"Cannot read .* Give an audio"):
            read_audio(path)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sound(tmp_path / "a.wav", tone(1))
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile a.wav\n")
    with pytest.raises(PippinError, match="Cannot read"):
        read_audio("list.wav")
