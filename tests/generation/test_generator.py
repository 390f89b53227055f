import io
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import pippin
from pippin.generation import drivers
from tests.support.language import byte_tokenizer, converted, random_tokens, tiny


def transformers_text(source, tokens, count, **options):
    made = source.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False, **options)
    return byte_tokenizer().decode(made[0, len(tokens) :], skip_special_tokens=True)


@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_greedy_text_is_transformers(lm, source, penalty):
    expected = transformers_text(
        source, byte_tokenizer().encode("Hello"), 16, repetition_penalty=penalty
    )
    assert lm.generate("Hello", 16, repetition_penalty=penalty) == expected


def test_chat_uses_the_template(lm, source):
    messages = [{"role": "user", "content": "Hi"}]
    tokens = byte_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = transformers_text(source, tokens, 8)
    assert lm.generate("Hi", 8, chat=True) == lm.generate(messages, 8) == expected


def test_a_chat_keeps_its_cache_and_answers_as_if_from_scratch(lm):
    chat = lm.chat(system="Be brief")
    first = chat.stream("Hi", 4)
    list(first)
    history = [*chat.messages, {"role": "user", "content": "More"}]
    second = chat.stream("More", 8)
    assert "".join(second) == lm.generate(history, 8)
    assert second.cached_tokens >= first.prompt_tokens


def test_a_new_turn_ends_an_unfinished_reply(lm):
    chat = lm.chat()
    unfinished = chat.stream("Hi", 32)
    start = next(unfinished)
    chat.send("More", 2)
    assert list(unfinished) == []
    assert chat.messages[1] == {"role": "assistant", "content": start}


def test_a_full_context_leaves_the_chat_usable(lm):
    chat = lm.chat()
    with pytest.raises(pippin.PippinError, match=r"context is full.*holds 128"):
        chat.send("x" * 200)
    assert chat.send("Hi", 8) == lm.generate("Hi", 8, chat=True)


def test_endings(lm):
    def ending(*arguments, **options):
        reply = lm.stream(*arguments, **options)
        list(reply)
        return reply.ending, len(reply.tokens)

    assert ending("Hello", 3) == ("length", 3)
    assert ending("Hello", 0) == ("length", 0)
    assert ending("x" * 125, 64) == ("context", 3)
    whole = lm.generate("Hello", 16)
    assert lm.generate("Hello", 16, stop=whole[5:8]) == whole[: whole.index(whole[5:8])]


def test_a_stop_token_ends_the_text(path):
    lm = pippin.load_lm(path)
    assert lm.stop_tokens == {2}
    tokens = list(lm.stream("Hello", 8).token_ids())
    lm.stop_tokens = {tokens[4]}
    assert list(lm.stream("Hello", 8).token_ids()) == tokens[: tokens.index(tokens[4])]


def test_long_prompts_are_fed_in_chunks(lm, monkeypatch):
    tokens = random_tokens(50)
    whole = lm.logits(tokens)
    monkeypatch.setattr(drivers, "_CHUNK", 16)
    assert [len(run) for run in lm.session().feed_in_runs(tokens)] == [16, 16, 16, 2]
    np.testing.assert_allclose(lm.logits(torch.tensor([tokens])), whole, atol=0.02)


def test_seeds_repeat_and_threads_do_not_mix(lm):
    def sample(seed):
        return lm.generate("Hello", 12, temperature=1, seed=seed)

    alone = list(map(sample, range(4)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(sample, range(4))) == alone
    assert len(set(alone)) == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.generate(""), "empty"),
        (lambda lm: lm.generate("", chat=True), "empty"),
        (lambda lm: lm.generate("\udc80"), "UTF-8"),
        (lambda lm: lm.generate("x" * 128), "context is full"),
        (lambda lm: lm.generate("x", -1), "max_new_tokens"),
        (lambda lm: lm.generate("x", top_p=0), "top_p"),
        (lambda lm: lm.generate("x", stop=""), "stop string"),
        (lambda lm: lm.generate("x", beams=2), "no generation option beams"),
        (lambda lm: lm.chat().send("x", continues=True), "no generation option continues"),
        (lambda lm: lm.generate("x", 2.5), "max_new_tokens cannot be 2.5"),
        (lambda lm: lm.generate("x", temperature="hot"), "temperature"),
        (lambda lm: lm.generate("x", stop=[1]), "stop"),
        (lambda lm: lm.generate("x", bad_words_ids=[[999]]), "do not fit this model"),
        (lambda lm: lm.generate("x", suppress_tokens=range(259)), "forbid every token"),
        (lambda lm: lm.generate("x" * 10**6), "1,000,000 characters"),
        (lambda lm: lm.generate([{"role": "user", "text": "x"}]), "content"),
        (lambda lm: lm.generate([{"role": "user", "content": object()}]), "plain data"),
        (lambda lm: lm.chat().send(5), "must be text"),
        (lambda lm: lm.generate("x", session=5), "session must be"),
        (lambda lm: lm.generate("xyz", max_length=3), "max_length is 3"),
        (lambda lm: lm.generate("x", tools=[{"name": "f"}]), "tools, and this model's chat"),
        (lambda lm: lm.generate("x", tools="f"), "list of JSON schemas"),
        (lambda lm: lm.generate("x", tools=[lambda x: x]), "docstring"),
        (lambda lm: lm.generate("x", chat=True, role="cook"), "no generation option role"),
        (lambda lm: lm.logits([[1], [2, 3]]), "one sequence"),
        (lambda lm: lm.logits([]), "empty"),
        (lambda lm: lm.logits([259]), "0 to 258"),
        (lambda lm: lm.logits([[1, 2], [3, 4]]), "one sequence"),
        (lambda lm: lm.logits([1] * 129), "context is full"),
    ],
)
def test_bad_requests(lm, call, message):
    with pytest.raises(pippin.PippinError, match=message):
        call(lm)


def test_without_a_tokenizer_it_takes_token_ids(tmp_path):
    lm = converted(tiny(), tmp_path, verify=False)
    assert len(list(lm.stream([5, 6], 3).token_ids())) == 3
    with pytest.raises(pippin.PippinError, match="no tokenizer"):
        lm.generate("Hello")


def test_a_tokenizer_from_a_folder_of_its_own(source, lm, tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    other = converted(source, tmp_path, tokenizer=tmp_path / "tokenizer", verify=False)
    assert other.generate("Hi", 4, chat=True) == lm.generate("Hi", 4, chat=True)


def test_other_packages_are_not_language_models(tmp_path):
    path = pippin.convert(torch.nn.ReLU().eval(), (torch.ones(2),), path=tmp_path / "relu").path
    with pytest.raises(pippin.PippinError, match="not a language model"):
        pippin.load_lm(path)


def test_generate_command(cli, lm, path):
    shown = cli("generate", path, "Hi", "-n", 8)
    assert shown.status == 0
    assert "reply: 8 tokens" in shown.err
    assert "tokens/s" in shown.err
    assert cli("generate", path, "Hi", "-n", 8, "--json").json["text"] == lm.generate(
        "Hi", 8, chat=True
    )
    assert cli("generate", path, "Hi", "-n", 8, "--no-chat", "--json").json["text"] == lm.generate(
        "Hi", 8
    )
    assert cli("generate", path, "").status == 2


def test_standard_input_that_is_not_text(path):
    command = [sys.executable, "-m", "pippin", "generate", path, "-"]
    strict = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}
    done = subprocess.run(command, input=b"\xff\xfe", capture_output=True, env=strict)
    assert (done.returncode, done.stderr) == (2, b"Error: The prompt is not valid UTF-8 text.\n")


def test_a_prompt_saved_on_windows_in_an_ascii_locale(cli, path):
    command = [sys.executable, "-m", "pippin", "generate", path, "-", "-n", "8", "--json"]
    plain = os.environ | {"PYTHONIOENCODING": "ascii"}
    saved = "Café\r\nau lait".encode("utf-8-sig")
    found = json.loads(subprocess.run(command, input=saved, capture_output=True, env=plain).stdout)
    expected = cli("generate", path, "Café\nau lait", "-n", 8, "--json").json
    assert (found["text"], found["prompt_tokens"]) == (expected["text"], expected["prompt_tokens"])


def test_chat_command(cli, path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nMore\n/clear\nHi\n/exit\nunread\n"))
    shown = cli("chat", path, "-n", 4)
    prompts = [int(line.split()[1]) for line in shown.err.splitlines()]
    assert shown.status == 0
    assert prompts[0] == prompts[2] < prompts[1]
    assert len(prompts) == 3
