"""Compression of language models."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

import pippin
from pippin import Compression
from pippin.compression.loss import language_loss
from pippin.package.language_model import TOKENIZER_FILE
from pippin.package.metadata import KEY
from pippin.package.reader import read
from pippin.package.writer import write
from pippin.sources.tokenizer import tokenizer_files
from tests.compression.helpers import (
    byte_tokenizer,
    decompressed,
    formats,
    operations,
    sqnr,
    tiny_llama,
)
from tests.support.apple import read_back
from tests.support.language import tiny


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    path = tmp_path_factory.mktemp("floats") / "m.mlpackage"
    return pippin.convert(tiny_llama(), path=path, tokenizer=byte_tokenizer()).path


def kl(expected, found):
    wanted, got = (torch.as_tensor(each).log_softmax(-1) for each in (expected, found))
    return (wanted.exp() * (wanted - got)).sum(-1).mean().item()


def test_int4_stores_the_tied_table_once_and_reports_the_real_loss(floats, tmp_path):
    report = pippin.compress(floats, tmp_path / "m", "int4")
    read_back(report.path)
    tables = [
        op for op in operations(report.path, "constexpr") if op.outputs[0].tensor.shape[0] == 256
    ]
    assert len(tables) == 1
    assert [each.reason for each in report.compression.weights if each.reason] == [
        "computed table"
    ] * 2
    assert not [finding for finding in report.findings if finding.level == "error"]

    ids = torch.randint(256, (128,), generator=torch.Generator().manual_seed(0))
    logits = [pippin.load_lm(path).logits(ids) for path in (floats, report.path)]
    assert report.compression.loss.kl == pytest.approx(kl(*logits), rel=0.4)
    assert report.compression.calibrated_on == "text that the model sampled"
    assert report.compression.measured_on == "a fixed passage"


@pytest.mark.parametrize(
    ("layout", "name", "most_kl"),
    [
        ("swift", "int4", 0.4),
        ("swift", "palette8", 0.003),
        ("gpu", "palette6", 0.04),
        ("ane", "int8", 0.003),
        ("ane", Compression("int4", block_size=0), 0.5),
    ],
)
def test_each_layout_decodes_as_it_prefills(layout, name, most_kl, tmp_path):
    options = {"layout": layout, "context": 128, "tokenizer": byte_tokenizer()}
    report = pippin.convert(tiny_llama(), path=tmp_path / "m", compress=name, **options)
    read_back(report.path)
    assert not [finding for finding in pippin.check(report.path) if finding.level == "error"]
    assert report.compression.loss.kl < most_kl
    model, ids = pippin.load_lm(report.path), list(range(40, 48))
    session = model.session()
    assert sqnr(model.logits(ids), np.concatenate([session.feed([each]) for each in ids])) > 35


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["gpu", "swift", "ane"])
@pytest.mark.parametrize("name", ["int8", "int4", "w8a8", *(f"palette{n}" for n in "23468")])
def test_no_format_brings_a_known_fault_into_a_layout(layout, name, tmp_path):
    options = {"layout": layout, "context": 128, "tokenizer": byte_tokenizer()}
    compress = Compression(name, block_size=0) if (layout, name) == ("ane", "int4") else name
    if name == "palette2":  # So small a model collapses with two bits throughout.
        compress = Compression("palette8", rules={"*.up_proj": name})
    report = pippin.convert(tiny_llama(), path=tmp_path / "m", compress=compress, **options)
    assert [each.rule for each in pippin.check(report.path) if each.rule[0] in "HW"] == []


def test_coremltools_decompresses_a_stateful_model_to_the_same_logits(floats, tmp_path):
    report = pippin.compress(floats, tmp_path / "m", Compression("int4", method="round"))
    paths = report.path, decompressed(report.path, tmp_path / "dense.mlpackage")
    assert sqnr(*(pippin.load_lm(path).logits(range(20)) for path in paths)) > 60


def test_w8a8_takes_no_range_from_a_function_that_hardly_ran(tmp_path):
    # The last token of this text is the only one that `decode` sees.
    options = {"layout": "ane", "context": 128, "calibration": [range(65)]}
    report = pippin.convert(tiny_llama(), path=tmp_path / "m", compress="w8a8", **options)
    functions = read(report.path).functions.items()
    quantizing = {
        name for name, each in functions for op in each.block.walk() if op.type == "quantize"
    }
    assert quantizing == {"prefill", "prefill_head"}


def test_calibrating_on_given_text_lowers_the_loss(floats, tmp_path, cli):
    text = tmp_path / "text.txt"
    text.write_text(pippin.convert.__doc__)
    arguments = ["compress", floats, "-o", tmp_path / "m", "--compress", "int4", "--json"]
    plain = cli(*arguments, "--method", "round").json["compression"]
    calibrated = cli(*arguments, "--calibration", text).json["compression"]
    assert calibrated["calibrated_on"] == "the text given"
    assert calibrated["measured_on"] == "the end of the text given, which was held out"
    assert calibrated["loss"]["kl"] < 0.75 * plain["loss"]["kl"]


def test_another_converters_stateful_model_takes_w8a8(floats, tmp_path):
    model = read(floats)
    del model.user_metadata[KEY]
    model.attachments = {}
    write(model, tmp_path / "plain.mlpackage")
    report = pippin.compress(tmp_path / "plain.mlpackage", tmp_path / "m", "w8a8")
    read_back(report.path)
    assert report.compression.quantized_activations > 10
    assert report.compression.loss.kl < 0.05
    assert report.compression.measured_on == "other text that it sampled"
    assert KEY not in read(report.path).user_metadata


def test_a_split_neural_engine_model_gets_only_its_formats(tmp_path):
    options = {"path": tmp_path / "m", "layout": "ane", "context": 128, "parts": 2}
    with pytest.raises(pippin.PippinError, match="Use palette4"):
        pippin.convert(tiny_llama(), compress="int4", **options)
    request = Compression("palette4", rules={"lm_head": "palette8"})
    report = pippin.convert(tiny_llama(), compress=request, **options)
    read_back(report.path)
    assert set(formats(report).values()) == {"palette4", "palette8", "none"}
    assert "N-WEIGHTS" not in {finding.rule for finding in report.findings}
    with pytest.raises(pippin.PippinError, match="Use palette4"):
        pippin.compress(report.path, tmp_path / "again", "int4")


def test_max_size_counts_the_whole_package(floats, tmp_path):
    report = pippin.compress(floats, tmp_path / "m", max_size="130kB")
    assert 115_000 < report.size_bytes <= 130_000


def test_a_size_that_the_floats_meet_changes_nothing(floats, tmp_path):
    report = pippin.compress(floats, tmp_path / "m", Compression(max_size="1MB", method="round"))
    assert set(formats(report).values()) == {"none"}


@pytest.mark.parametrize("joint", ["_", " "])
def test_the_tokenizer_is_stored_small_and_unchanged(joint):
    vocabulary = {token: at for at, token in enumerate(["a", joint, f"a{joint}", f"a{joint}a"])}
    backend = Tokenizer(BPE(vocabulary, [("a", joint), (f"a{joint}", "a")]))
    files = tokenizer_files(PreTrainedTokenizerFast(tokenizer_object=backend), tiny())
    stored = files[TOKENIZER_FILE]
    assert Tokenizer.from_buffer(stored).encode(f"a{joint}aa").ids == [3, 0]
    assert (b'"a _"' in stored) == (joint == "_")


def test_the_measures_by_hand():
    wanted = torch.tensor([[0.5, 0.25, 0.25], [0.1, 0.8, 0.1], [1, 1, 1]]).log()
    got = torch.tensor([[0.25, 0.5, 0.25], [0.1, 0.8, 0.1], [1, 1, 1]]).log()
    loss = language_loss([[2, 0, 1]], [wanted], [got])
    assert loss.kl == pytest.approx(0.25 * 0.693147 / 2, rel=1e-4)
    assert (loss.top1, loss.tokens) == (0.5, 2)
    assert (loss.perplexity, loss.float_perplexity) == pytest.approx((0.2**-0.5, 0.4**-0.5))


def test_a_token_that_both_models_rule_out_costs_nothing():
    logits = torch.tensor([[0.5, 0.5, 0.0]] * 2).log()
    assert language_loss([[0, 1]], [logits], [logits]).kl == 0


@pytest.mark.hub
@pytest.mark.sweep
@pytest.mark.parametrize(("name", "most"), [("int4", 0.16), ("int8", 0.01)])
def test_smollm2(name, most, tmp_path):
    report = pippin.convert(
        "HuggingFaceTB/SmolLM2-135M-Instruct", path=tmp_path / "m", compress=name
    )
    assert report.compression.loss.kl < most
