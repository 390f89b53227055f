"""`pippin chat`: a conversation with a language model's package."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from pippin.cli import generate
from pippin.cli.output import printable
from pippin.errors import PippinError

_USUAL_LENGTH = 512


def chat(
    package: generate.Package,
    max_new_tokens: generate.MaxNewTokens = None,
    system: generate.System = None,
    temperature: generate.Temperature = None,
    top_k: generate.TopK = None,
    top_p: generate.TopP = None,
    repetition_penalty: generate.Penalty = None,
    num_beams: generate.Beams = None,
    seed: generate.Seed = None,
    stop: generate.Stop = None,
    tools: generate.Tools = None,
    thinking: generate.Thinking = None,
    adapter: generate.Adapter = None,
    backend: generate.Backend = "auto",
) -> None:
    """Chat with a language model's package, a line a turn. /clear starts over and /exit ends.

    `/image FILE` shows an image with the next message.
    """
    from pippin.generation import load_generator

    model = load_generator(package, adapter=adapter, backend=backend)
    conversation = model.chat(system, **generate.template_arguments(tools, thinking))
    if max_new_tokens is None:
        max_new_tokens = model.settings.max_new_tokens or _USUAL_LENGTH
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        print(
            "/clear starts over, Ctrl-C cuts a reply short, /exit or Ctrl-D ends.", file=sys.stderr
        )
    images: list[str] = []
    for message in _messages("> " if is_interactive else ""):
        if message == "/clear":
            conversation.clear()
            images.clear()
            continue
        if message.startswith("/image "):
            images.append(message.removeprefix("/image ").strip())
            continue
        shown, images = images, []
        forgotten = len(conversation.forgotten)
        try:
            reply = conversation.stream(
                message,
                max_new_tokens,
                images=shown,
                temperature=temperature,
                top_k=top_k,
                top_p=top_p,
                repetition_penalty=repetition_penalty,
                num_beams=num_beams,
                seed=seed,
                stop=stop,
            )
            if dropped := len(conversation.forgotten) - forgotten:
                print(
                    f"[To make room, the oldest {dropped} messages are forgotten.]", file=sys.stderr
                )
            generate.show(reply)
        except (PippinError, KeyboardInterrupt) as error:
            if not is_interactive:
                raise
            if isinstance(error, PippinError):
                print(printable(str(error)), file=sys.stderr)


def _messages(prompt: str) -> Iterator[str]:
    with suppress(EOFError):
        while (line := input(prompt).strip()) not in ("/exit", "/quit"):
            if line:
                yield line
