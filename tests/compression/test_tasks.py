"""The report speaks in the task's terms, and known kinds of model calibrate on realistic inputs."""

import math

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import pippin
from pippin.compression.loss import LanguageLoss
from pippin.compression.report import CompressionReport
from pippin.compression.tasks import _same_detections, same_texts
from pippin.runtime.suppression import Detection
from tests.compression.helpers import byte_tokenizer, mlp, tiny_llama
from tests.support.zoo import randomize

TEXTS = [f"{count} ripe apples fell on day {count * 7}." for count in range(20)]


def checkpoint(folder, kind, **config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=257, num_hidden_layers=1, max_position_embeddings=96, **sizes, **config
    )
    model, tokenizer = getattr(transformers, f"BertFor{kind}")(config).eval(), byte_tokenizer()
    randomize(model, {})
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_the_same_label_is_counted_on_the_samples(tmp_path):
    model, samples = mlp(64, 64, 32), list(torch.randn(40, 1, 64))
    options = {"labels": list(map(str, range(32))), "compress": "palette3", "samples": samples}
    report = pippin.convert(model, (samples[0],), path=tmp_path / "m", **options)
    loaded = pippin.load(report.path)
    name = loaded.interface.predicted_label
    same = sum(loaded.predict({"input": x})[name] == str(int(model(x).argmax())) for x in samples)
    assert report.compression.task.value == same / 40 < 0.85
    assert f"the same label for {same} of 40 inputs" in str(report)
    assert "POOR" in str(report)


def test_noise_gives_no_figure_for_the_task(tmp_path):
    args = (torch.randn(1, 64),)
    report = pippin.convert(mlp(64, 64, 32), args, path=tmp_path / "m", compress="int8")
    assert report.compression.task is None
    assert "POOR" not in str(report)


def test_embeddings_are_judged_by_how_they_rank_each_other(tmp_path):
    class Embedder(nn.Sequential):
        def forward(self, x):
            return {"embedding": super().forward(x)}

    model, calls = Embedder(*mlp(64, 64, 32)).eval(), list(torch.randn(10, 8, 64))
    options = {"compress": "int4", "calibration": calls}
    report = pippin.convert(model, (calls[0],), path=tmp_path / "m", **options)

    def similarities(run):
        units = nn.functional.normalize(torch.cat([run(x)["embedding"] for x in calls[-2:]]))
        return (units @ units.T).detach()[np.triu_indices(16, 1)]

    both = np.stack([similarities(model), similarities(pippin.load(report.path))])
    squares = np.square(np.diff(both.argsort().argsort(), axis=0)).sum()
    expected = 1 - 6 * squares / (120**3 - 120)
    assert report.compression.task.measure == "rank_correlation"
    assert report.compression.task.value == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("kind", "labels", "sizes", "words"),
    [
        ("SequenceClassification", 3, None, "same label for 21 of 21 inputs"),
        ("SequenceClassification", 1, None, "over 21 scores"),
        ("TokenClassification", 3, {"length": [32, 64]}, " tokens; SQNR"),
    ],
)
def test_a_text_model_reads_real_text_by_default(kind, labels, sizes, words, tmp_path):
    source = checkpoint(tmp_path / "source", kind, num_labels=labels)
    report = pippin.convert(source, path=tmp_path / "m", compress="int8", sizes=sizes)
    assert report.compression.calibrated_on == "Pippin's sample text"
    assert words in str(report)


def test_a_text_model_calibrates_on_the_lines_of_a_file(tmp_path, cli):
    source = checkpoint(tmp_path / "source", "SequenceClassification")
    floats = pippin.convert(source, path=tmp_path / "floats", verify=False).path
    (file := tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    flags = ["-o", tmp_path / "m", "--calibration", file, "--json"]
    report = cli("compress", floats, *flags).json["compression"]
    assert report["calibrated_on"] == "16 of the inputs given"
    assert report["task"]["text"] == "the same label for 4 of 4 inputs"


def test_an_image_input_is_calibrated_on_pictures(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3)).eval()
    images = {"input": pippin.Image(1 / 255)}
    args = (torch.rand(1, 3, 24, 32),)
    report = pippin.convert(model, args, path=tmp_path / "m", images=images, compress="int4")
    assert report.compression.calibrated_on == "made-up pictures"
    assert "give photographs" in report.compression.measured_on


def test_words_that_differ_are_counted_as_edits():
    score = same_texts(["the cat sat down", "on a mat"], ["the cat sat down", "on the mat now"])
    assert (score.value, score.is_poor) == (2 / 7, True)
    assert "the same transcript for 1 of 2" in score.text


def test_case_and_punctuation_count_only_in_written_text():
    texts = ["Well, it's late."], ["well its late"]
    assert same_texts(*texts).value == 0
    assert same_texts(*texts, is_speech=False).value == 1


def test_a_detection_needs_its_label_and_its_place():
    cat, dog = Detection("cat", 0.9, (0, 0, 0.4, 0.4)), Detection("dog", 0.8, (0.5, 0.5, 1, 1))
    found = [cat._replace(box=(0, 0, 0.4, 0.45)), cat, dog._replace(label="cat")]
    score = _same_detections([[cat, dog], [dog]], [found, [dog._replace(box=cat.box)]])
    assert score.text == "the same detection for 1 of 3 objects, and 3 others"


@pytest.mark.parametrize(
    ("kl", "top1", "verdict"),
    [(1.46, 0.39, "collapsed"), (0.6, 0.6, "poor"), (0.1, 0.82, "fine"), (0.01, 0.3, "fine")],
)
def test_a_model_that_loses_its_top_token_does_not_read_as_fine(kl, top1, verdict):
    loss = LanguageLoss(kl, top1, 30, 20, 500)
    assert loss.collapsed == (verdict == "collapsed")
    assert ("POOR" in str(CompressionReport(2, 1, [], loss=loss))) == (verdict != "fine")


def test_verify_gives_the_perplexity_of_both_models(tmp_path, cli):
    model, tokenizer, source = tiny_llama(), byte_tokenizer(), tmp_path / "source"
    model.config.max_position_embeddings = 512
    model.save_pretrained(source)
    tokenizer.save_pretrained(source)
    path = pippin.convert(source, path=tmp_path / "m", compress="int4", verify=False).path
    (file := tmp_path / "essay.txt").write_text(text := " ".join(TEXTS)[:400])
    found = cli("verify", path, source, "--samples", file, "--json").json["verification"]

    ids = torch.tensor(tokenizer.encode(text))
    for name, logits in [
        ("source_perplexity", model(ids[None]).logits[0]),
        ("perplexity", torch.from_numpy(pippin.load_lm(path).logits(ids))),
    ]:
        nats = nn.functional.cross_entropy(logits[:-1], ids[1:]).item()
        assert found[name] == pytest.approx(math.exp(nats), rel=1e-3)
    assert found["sample_tokens"] == 399
    assert "Perplexity on the 399 tokens" in str(pippin.verify(path, source, samples=[text]))


@pytest.mark.hub
@pytest.mark.sweep
def test_whisper_in_eight_bits_does_not_read_as_poor(tmp_path):
    report = pippin.convert("openai/whisper-base", path=tmp_path / "w", compress="int8")
    assert report.compression.task.value < 0.05
