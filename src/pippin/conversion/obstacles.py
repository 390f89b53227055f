"""Looks past what has stopped a capture, so that one refusal lists all that is in the way."""

from collections.abc import Mapping
from contextlib import suppress

from pippin.capture.api import capture_all, trace_input
from pippin.capture.entries import Entry
from pippin.conversion.options import Options
from pippin.errors import Refusal, Refused
from pippin.lowering import lower


def with_later_obstacles(
    refused: Refused, entries: Mapping[str, Entry], options: Options
) -> Refused:
    later: list[Refusal] = []
    # The graph is made of guesses, and anything may fail on it.
    with suppress(Exception):
        later = _later_obstacles(entries, options)
    new = [x for x in later if options.sizes is None or x.code != "flexible-size"]
    return Refused({(x, x.site): x for x in (*refused.refusals, *new)}.values(), refused.advice)


def _later_obstacles(entries: Mapping[str, Entry], options: Options) -> list[Refusal]:
    sources = {
        name: trace_input(entry.model, *entry.example(), entry.dynamic_shapes)
        for name, entry in entries.items()
    }
    found = []
    for capture in capture_all(sources, passes_obstacles=True).values():
        try:
            lower(capture, options.target)
        except Refused as refused:
            found += refused.refusals
    return found
