"""`pippin generate`: text from a language model's package."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pippin.cli.output import JsonFlag, emit, printable
from pippin.errors import PippinError

if TYPE_CHECKING:
    from pippin.generation import Stream
    from pippin.generation.options import Length

Package = Annotated[Path, typer.Argument(help="A language model's package, or its Hub id.")]
MaxNewTokens = Annotated[
    int | None,
    typer.Option("--max-new-tokens", "-n", help="The longest reply. By default, the checkpoint's."),
]
System = Annotated[str | None, typer.Option(help="A system message for the chat template.")]
Temperature = Annotated[
    float | None, typer.Option(help="0 takes the likeliest token. By default, the checkpoint's.")
]
TopK = Annotated[int | None, typer.Option(help="Sample from this many likeliest tokens.")]
TopP = Annotated[
    float | None, typer.Option(help="Sample from the likeliest tokens that sum to this.")
]
Penalty = Annotated[
    float | None,
    typer.Option(help="Above 1, discourages tokens already seen. By default, the checkpoint's."),
]
Beams = Annotated[
    int | None, typer.Option(help="Above 1, beam search. By default, the checkpoint's.")
]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, typer.Option(help="End before this text. May be repeated.")]
Tools = Annotated[
    Path | None,
    typer.Option(
        help="A JSON file that lists tools for the chat template.", exists=True, dir_okay=False
    ),
]
Thinking = Annotated[bool | None, typer.Option(help="Sets the chat template's enable_thinking.")]
Adapter = Annotated[str | None, typer.Option(help="One of the package's adapters, by name.")]
Backend = Annotated[str, typer.Option(help="auto, portable or coreml.")]

_USUAL_LENGTH = 256
_ENDINGS = {
    "stop": "",
    "length": " Stopped at --max-new-tokens.",
    "context": " Stopped because the context is full; convert with a larger --context.",
}


def generate(
    package: Package,
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read it from stdin.")] = "",
    image: Annotated[
        list[Path] | None, typer.Option(help="An image that the prompt is about. May be repeated.")
    ] = None,
    audio: Annotated[
        list[Path] | None, typer.Option(help="A recording that it is about. May be repeated.")
    ] = None,
    max_new_tokens: MaxNewTokens = None,
    chat: Annotated[
        bool | None,
        typer.Option(help="Use the chat template. By default, when the package has one."),
    ] = None,
    system: System = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: Penalty = None,
    num_beams: Beams = None,
    seed: Seed = None,
    stop: Stop = None,
    tools: Tools = None,
    thinking: Thinking = None,
    adapter: Adapter = None,
    backend: Backend = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Generate text from a language model's package."""
    from pippin.generation import load_generator

    if chat is False and (system or tools or thinking is not None):
        raise typer.BadParameter(
            "--system, --tools and --thinking need the chat template, so leave out --no-chat."
        )
    model = load_generator(package, adapter=adapter, backend=backend)
    uses_chat = system or (model.text.has_chat_template if chat is None else chat)
    has_limit = model.settings.max_new_tokens or (model.settings.max_length and not uses_chat)
    usual: Length = "auto" if has_limit else _USUAL_LENGTH
    reply = (model.chat(system) if uses_chat else model).stream(
        sys.stdin.read() if prompt == "-" else prompt,
        usual if max_new_tokens is None else max_new_tokens,
        images=image,
        audio=audio,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        num_beams=num_beams,
        seed=seed,
        stop=stop,
        **template_arguments(tools, thinking),
    )
    if as_json:
        emit({"text": "".join(reply), **_figures(reply)}, "", as_json)
    else:
        show(reply)


def template_arguments(tools: Path | None, thinking: bool | None) -> dict[str, Any]:
    try:
        return {"tools": tools and json.loads(tools.read_bytes()), "enable_thinking": thinking}
    except ValueError as error:
        raise PippinError(
            f"{tools} is not JSON ({error}). Give a list of tools' schemas."
        ) from None


def show(reply: "Stream") -> None:
    """Print a reply as it comes, and then its speed on stderr."""
    try:
        for piece in reply:
            print(printable(piece), end="", flush=True)
    finally:
        print(flush=True)
    speeds = ["reply: {new_tokens} tokens, {tokens_per_second} tokens/s"]
    # An encoder-decoder's prompt is its start token alone.
    if reply.prompt_tokens > 1:
        speeds.insert(0, "prompt: {prompt_tokens} tokens, {prompt_tokens_per_second} tokens/s")
    summary = "; ".join(speeds).format(**_figures(reply))
    print(f"[{summary}]{_ENDINGS[reply.ending]}", file=sys.stderr)


def _figures(reply: "Stream") -> dict[str, object]:
    def rate(count: int, seconds: float) -> float:
        return round(count / seconds, 1) if seconds else 0

    return {
        "prompt_tokens": reply.prompt_tokens,
        "prompt_tokens_per_second": rate(
            reply.prompt_tokens - reply.cached_tokens, reply.prompt_seconds
        ),
        "new_tokens": len(reply.tokens),
        "tokens_per_second": rate(reply.decode_steps, reply.decode_seconds),
        "ending": reply.ending,
    }
