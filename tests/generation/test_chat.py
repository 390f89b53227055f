"""Template arguments, long conversations, and prompts that share their start."""

import gc
import io
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import pippin
from pippin.generation.text import Text
from pippin.sources.tokenizer import special_tokens, tokenizer_files
from tests.support.language import CHAT_TEMPLATE, byte_tokenizer, converted

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% for each in documents or [] %}{{ each.text }}{% endfor %}{{ mood | default('') }}"
    "{% for message in messages %}{{ message.reasoning_content }}{% endfor %}"
    + CHAT_TEMPLATE
    + "{% if enable_thinking is false %}<think></think>{% endif %}"
)
TOOL = {"type": "function", "function": {"name": "ripen"}}
ASKED = [{"role": "user", "content": "Hi"}]
OPENING = "A start that many prompts have in common. "


def weigh(apple: str) -> float:
    """Weighs an apple.

    Args:
        apple: Its name.
    """


@pytest.fixture(scope="module")
def with_tools(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    converted(source, folder, tokenizer=byte_tokenizer(TEMPLATE), verify=False)
    return folder / "model.mlpackage"


@pytest.mark.parametrize(
    ("template", "messages", "arguments"),
    [
        (TEMPLATE, ASKED, {"tools": [TOOL, weigh], "enable_thinking": False, "mood": "ripe"}),
        (TEMPLATE, ASKED, {"documents": [{"text": "é"}], "add_generation_prompt": False}),
        (TEMPLATE, [{"role": "assistant", "content": "A ", "reasoning": "hm"}], {}),
        (CHAT_TEMPLATE, ASKED, {"enable_thinking": False, "tools": []}),
        ({"default": CHAT_TEMPLATE, "tool_use": TEMPLATE}, ASKED, {"tools": [TOOL]}),
        *(
            (each, [*ASKED, {"role": "assistant", "content": "A "}], {"continue_final_message": 1})
            for each in (TEMPLATE, TEMPLATE.replace(".content", ".content | trim"))
        ),
    ],
)
def test_template_arguments_act_as_in_transformers(source, template, messages, arguments):
    tokenizer = byte_tokenizer(template)
    text = Text(tokenizer_files(tokenizer, source), special_tokens(tokenizer))
    usual = {"add_generation_prompt": "continue_final_message" not in arguments}
    expected = tokenizer.apply_chat_template(messages, tokenize=False, **usual | arguments)
    assert text.render_chat(messages, arguments) == expected


def test_tools_reach_the_model_from_a_call_a_chat_and_the_command(with_tools, cli, tmp_path):
    lm, arguments = pippin.load_lm(with_tools), {"tools": [TOOL], "enable_thinking": False}
    prompt = byte_tokenizer(TEMPLATE).apply_chat_template(
        ASKED, add_generation_prompt=True, **arguments
    )["input_ids"]
    expected = lm.generate(prompt, 6)
    chat = lm.chat(**arguments)
    for reply in (lm.stream("Hi", 6, **arguments), chat.stream("Hi", 6)):
        assert ("".join(reply), reply.prompt_tokens) == (expected, len(prompt))
    (file := tmp_path / "tools.json").write_text(json.dumps([TOOL]), encoding="utf-8-sig")
    shown = cli("generate", with_tools, "Hi", "-n", 6, "--tools", file, "--no-thinking", "--json")
    assert (shown.json["text"], shown.json["prompt_tokens"]) == (expected, len(prompt))

    chat.send({"role": "tool", "content": "3"}, 2)
    assert [each["role"] for each in chat.messages] == ["user", "assistant", "tool", "assistant"]


def test_a_chat_outlives_its_context(lm):
    chat, said = lm.chat(system="S", max_new_tokens=3), [f"Q{n}" for n in range(7)]
    for message in said:
        reply = chat.stream(message)
        assert "".join(reply) == lm.generate(chat.messages[:-1], 3)
        assert reply.ending == "length"
    assert chat.forgotten
    assert [each["role"] for each in chat.messages[:2]] == ["system", "user"]
    assert [each["content"] for each in (chat.forgotten + chat.messages[1:])[::2]] == said

    before = chat.messages
    with pytest.raises(pippin.PippinError, match="context is full"):
        chat.send("x" * 200)
    assert chat.messages == before


def test_a_tools_result_is_forgotten_with_its_question(lm):
    chat = lm.chat(max_new_tokens=1)
    for _ in range(4):
        chat.send("Q" * 9)
        chat.send([{"role": "tool", "content": "R" * 9}])
        assert chat.messages[0]["role"] == "user"
    assert chat.forgotten


def test_the_command_says_what_it_forgets(cli, path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{'x' * 40}\n" * 3))
    shown = cli("chat", path, "-n", 4)
    assert shown.status == 0
    assert "oldest 2 messages are forgotten" in shown.err


def test_a_shared_start_is_computed_once(path):
    lm = pippin.load_lm(path)
    for number, options in enumerate([{}, {"stop": list("abcdefg")}, {"num_beams": 2}, {}]):
        prompt = f"{OPENING}{number}?"
        reply = lm.stream(prompt, 8, **options)
        assert "".join(reply) == lm.generate(prompt, 8, session=lm.session(), **options)
        assert reply.cached_tokens == (len(OPENING) if number else 0)
        lm.generate("?", 1)


def test_a_cache_serves_one_call_at_a_time(path):
    lm = pippin.load_lm(path)
    prompts = [f"{OPENING}{number}" for number in range(6)]
    expected = [lm.generate(prompt, 8, session=lm.session()) for prompt in prompts]
    lm.generate(OPENING, 1)
    unfinished = lm.stream(prompts[0], 8)
    start = next(unfinished)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: lm.generate(prompt, 8), prompts)) == expected
    assert start + "".join(unfinished) == expected[0]


def test_a_seeded_call_starts_afresh_unless_it_has_a_session(lm):
    session = lm.session()
    session.advance(lm.text.encode(OPENING))
    lm.generate(OPENING, 1)
    for own, cached in ((None, 0), (session, len(OPENING))):
        reply = lm.stream(f"{OPENING}?", 1, temperature=1, seed=0, session=own)
        list(reply)
        assert reply.cached_tokens == cached


def test_kept_caches_do_not_keep_a_dropped_model(path):
    lm = pippin.load_lm(path)
    gc.disable()
    try:
        lm.generate(OPENING, 2)
        dropped = weakref.ref(lm)
        del lm
        assert dropped() is None
    finally:
        gc.enable()
