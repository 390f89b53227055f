"""Several adapters over one copy of the base weights."""

import copy
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers as tf

import pippin
from pippin.package.reader import read_parts
from tests.support import vision
from tests.support.language import (
    CHAT_TEMPLATE,
    adapted,
    assert_matches,
    byte_tokenizer,
    converted,
    random_tokens,
    reference_logits,
    tiny,
    token_errors,
)
from tests.support.sound import tone, write_sound
from tests.support.speech import whisper_checkpoint
from tests.support.vision_types import tiny_pair

CONFIGS = {
    "legal": lambda: peft.LoraConfig(r=2, lora_alpha=2, target_modules="all-linear"),
    "Poetry-2": lambda: peft.LoraConfig(r=4, target_modules=["v_proj"], use_dora=True),
}
SIZES = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 256}
TOKENS = random_tokens(24)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The base's folder, the adapters' folders, and each model as peft runs it."""
    folder = tmp_path_factory.mktemp("adapters")
    for part in (tiny(**SIZES).bfloat16(), byte_tokenizer()):
        part.save_pretrained(folder / "base")
    models = {None: tf.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32)}
    for name, config in CONFIGS.items():
        models[name] = adapted(copy.deepcopy(models[None]), config())
        models[name].save_pretrained(folder / name)
    byte_tokenizer(f"In verse: {CHAT_TEMPLATE}").save_pretrained(folder / "Poetry-2")
    return folder / "base", {name: folder / name for name in CONFIGS}, models


@pytest.fixture(scope="module")
def report(sources, tmp_path_factory):
    base, adapters, _ = sources
    path = tmp_path_factory.mktemp("several") / "model"
    return pippin.convert(base, path=path, adapters=adapters, context=80)


def large_weights(path):
    """How many values the stored matrices of the base's size hold."""
    constants = {
        operand
        for model in read_parts(path).values()
        for function in model.functions.values()
        for operation in function.block.walk()
        for operand in operation.operands()
        if getattr(operand, "size", 0) >= 64 * 256
    }
    return sum(each.size for each in constants)


def assert_each_is_nearest_its_own(path, models):
    expected = {name: reference_logits(model, TOKENS) for name, model in models.items()}
    for name in models:
        found = pippin.load_lm(path, adapter=name).logits(TOKENS)
        errors = {each: token_errors(found, logits).mean() for each, logits in expected.items()}
        assert errors.pop(name) < min(errors.values()) / 2


def test_each_matches_peft_and_is_verified(report, sources):
    for name, model in sources[2].items():
        assert_matches(pippin.load_lm(report.path, adapter=name), model)
    assert_each_is_nearest_its_own(report.path, sources[2])
    assert all(f"with the adapter {name}" in str(report.verification) for name in CONFIGS)
    assert large_weights(report.path) == 64 * (2 * 259 + 2 * 3 * 256)


def test_the_ane_layout_in_parts(sources, tmp_path):
    base, adapters, models = sources
    converted(base, tmp_path, adapters=adapters, layout="ane", parts=2, context=64)
    for name, model in models.items():
        assert_matches(pippin.load_lm(tmp_path / "model", adapter=name), model)
    assert large_weights(tmp_path / "model") == 64 * (2 * 259 + 2 * 3 * 256)


@pytest.mark.parametrize(
    "format", ["int4", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("w8a8", "palette6"))]
)
def test_compression_shares_the_base_and_leaves_the_factors(report, sources, tmp_path, format):
    smaller = pippin.compress(report.path, tmp_path / "small", format)
    assert_each_is_nearest_its_own(smaller.path, sources[2])
    assert large_weights(smaller.path) == large_weights(report.path)
    assert "adapters" in smaller.compression.measured_on
    assert {x.format for x in smaller.compression.weights if "lora" in x.name} <= {"none"}


def test_the_commands(report, sources, cli):
    lm = pippin.load_lm(report.path, adapter="Poetry-2")
    assert lm.text.render_chat([{"role": "user", "content": "Hi"}]).startswith("In verse")
    shown = cli("generate", report.path, "Hi", "-n", 6, "--adapter", "Poetry-2", "--json")
    assert shown.json["text"] == lm.generate("Hi", 6, chat=True)
    unknown = cli("generate", report.path, "Hi", "--adapter", "medical")
    assert "no adapter 'medical'. It has legal, Poetry-2" in unknown.err
    base, adapters, _ = sources
    shown = cli("verify", report.path, base, "--adapter", f"legal={adapters['legal']}")
    assert shown.status == 0
    assert "not tried: the adapters Poetry-2" in shown.out


def test_verify_tells_adapters_apart_and_records_them(report, sources, tmp_path):
    base, adapters, models = sources
    with pytest.raises(pippin.Mismatch, match="with the adapter legal"):
        pippin.verify(report.path, base, adapters={"legal": models["Poetry-2"]})
    pippin.verify(report.path, base, adapters=adapters, save=tmp_path / "recording")
    assert "with the adapter legal" in str(pippin.verify(report.path, tmp_path / "recording"))


def test_peft_models_over_a_loaded_base_that_stays_as_it_was(tmp_path):
    base = tiny("qwen2", tie_word_embeddings=True)
    configs = {
        "head": peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], bias="all"),
        "ia3": peft.IA3Config(target_modules=["up_proj"], feedforward_modules=["up_proj"]),
        "words": peft.LoraConfig(r=2, lora_alpha=1, target_modules=["embed_tokens"]),
    }
    models = {name: adapted(copy.deepcopy(base), config) for name, config in configs.items()}
    before = reference_logits(base, TOKENS)
    converted(base, tmp_path, adapters=models, context=32)
    np.testing.assert_array_equal(reference_logits(base, TOKENS), before)
    for name, model in {None: base, **models}.items():
        assert_matches(pippin.load_lm(tmp_path / "model", adapter=name), model)


@pytest.mark.sweep
def test_an_adapter_of_stacked_experts(tmp_path):
    base = tiny("mixtral", num_hidden_layers=1)
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
    model = adapted(copy.deepcopy(base), config)
    converted(base, tmp_path, adapters={"a": model}, context=32, precision="float32")
    assert_each_is_nearest_its_own(tmp_path / "model", {None: base, "a": model})


@pytest.mark.sweep
def test_an_encoder_decoder(tmp_path):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    base = tf.T5ForConditionalGeneration(
        tf.T5Config(vocab_size=128, decoder_start_token_id=0, **sizes)
    ).eval()
    model = adapted(copy.deepcopy(base), peft.LoraConfig(task_type="SEQ_2_SEQ_LM"))
    converted(base, tmp_path, adapters={"a": model}, context=16, sizes={"source": [24]})
    expected = model(torch.tensor([TOKENS]), decoder_input_ids=torch.tensor([[0, 5]])).logits[0]
    found = pippin.load_lm(tmp_path / "model", adapter="a").logits([0, 5], source=TOKENS)
    assert token_errors(found, expected.detach().numpy()).max() < 0.01


@pytest.mark.sweep
def test_an_adapter_changes_the_image_encoder_too(tmp_path):
    base, processor = tiny_pair("idefics3")
    model = adapted(copy.deepcopy(base), peft.LoraConfig(target_modules=".*vision.*v_proj"))
    options = {"adapters": {"a": model}, "context": 128, "verify": False}
    plain = vision.converted(base, processor, tmp_path, precision="float32", **options)
    own = pippin.load_lm(next(tmp_path.glob("*.mlpackage")), adapter="a")
    errors = [
        vision.step_errors(lm, model.get_base_model(), processor, [vision.picture(50, 50)]).max()
        for lm in (own, plain)
    ]
    assert errors[0] < min(0.005, errors[1] / 5)


@pytest.mark.sweep
def test_whisper_transcribes_with_an_adapter(tmp_path, cli):
    base, *_ = whisper_checkpoint(tmp_path / "base")
    model = adapted(copy.deepcopy(base), peft.LoraConfig(target_modules=["v_proj", "fc1"]))
    model.save_pretrained(tmp_path / "a")
    model.merge_and_unload().save_pretrained(
        shutil.copytree(tmp_path / "base", tmp_path / "merged")
    )
    pippin.convert(tmp_path / "merged", path=tmp_path / "one", precision="float32")
    adapters = {"a": tmp_path / "a"}
    pippin.convert(tmp_path / "base", path=tmp_path / "two", precision="float32", adapters=adapters)
    write_sound(file := tmp_path / "tone.wav", tone(1))
    texts = [
        cli("transcribe", tmp_path / name, file, *flags).out
        for name, *flags in (["one"], ["two", "--adapter", "a"], ["two"])
    ]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda at: {"adapters": [at]}, "must be a dict"),
        (lambda at: {"adapters": {"a/b": at}}, "cannot name an adapter"),
        (lambda at: {"adapters": {"a-b": at, "A_B": at}}, "Rename 'A_B'"),
        (lambda at: {"adapters": {"a": 5}}, "folder, a Hub id or a PeftModel"),
        (lambda at: {"adapters": {"a": at.parent}}, "no adapter_config.json"),
        (lambda at: {"adapters": {"a": adapted(tiny())}}, "does not fit"),
        (lambda at: {"adapters": {"a": at}, "layout": "swift"}, "one function"),
        (lambda at: {"adapters": {"a": at}, "args": torch.tensor([[1]])}, "writes text"),
    ],
)
def test_bad_adapters(sources, options, message):
    with pytest.raises(pippin.PippinError, match=message):
        pippin.explain(sources[0], **options(sources[1]["legal"]))


def test_a_base_that_holds_an_adapter_is_not_adapted_twice(sources):
    _, adapters, models = sources
    with pytest.raises(pippin.PippinError, match="holds an adapter already"):
        pippin.explain(models["legal"].get_base_model(), adapters=adapters)


def test_an_adapter_that_acts_only_after_some_tokens_is_refused(sources):
    config = peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5])
    with pytest.raises(pippin.PippinError, match="aLoRA"):
        pippin.explain(sources[0], adapters={"a": adapted(tiny(**SIZES), config)})
