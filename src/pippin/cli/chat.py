"""`pippin chat`: a conversation with a language model's package."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from pippin.cli import generate
from pippin.cli.output import printable
from pippin.errors import PippinError


def chat(
    package: generate.Package,
    max_new_tokens: generate.MaxNewTokens = 512,
    system: generate.System = None,
    temperature: generate.Temperature = 0,
    top_k: generate.TopK = None,
    top_p: generate.TopP = 1,
    repetition_penalty: generate.Penalty = None,
    seed: generate.Seed = None,
    stop: generate.Stop = None,
    backend: generate.Backend = "auto",
) -> None:
    """Chat with a language model's package, a line a turn. /clear starts over and /exit ends."""
    from pippin.generation import load_lm

    model = load_lm(package, backend=backend)
    conversation = model.chat(system)
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        print(
            "/clear starts over, Ctrl-C cuts a reply short, /exit or Ctrl-D ends.", file=sys.stderr
        )
    for message in _messages("> " if is_interactive else ""):
        if message == "/clear":
            conversation.clear()
            continue
        try:
            reply = conversation.stream(
                message,
                max_new_tokens,
                temperature=temperature,
                top_k=top_k,
                top_p=top_p,
                repetition_penalty=repetition_penalty,
                seed=seed,
                stop=stop,
            )
            generate.show(reply)
        except (PippinError, KeyboardInterrupt) as error:
            if not is_interactive:
                raise
            if isinstance(error, PippinError):
                print(f"{printable(str(error))} /clear starts over.", file=sys.stderr)


def _messages(prompt: str) -> Iterator[str]:
    with suppress(EOFError):
        while (line := input(prompt).strip()) not in ("/exit", "/quit"):
            if line:
                yield line
