"""Renders a chat template in a process of its own, which is ended if it takes too much.

Jinja's sandbox keeps a template from running code, but not from looping or filling memory.
"""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from pippin.errors import PippinError
from pippin.generation.template_worker import UNREAD

MOST_SECONDS = 3
MOST_BYTES = 500_000_000
# A template may add this many characters to a few copies of the messages.
_MOST_ADDED = 200_000
_CURE = "Generate without chat (--no-chat), or convert again with a tokenizer whose template works."


def render(template: str, variables: Mapping[str, Any], needed: Sequence[str] = ()) -> str:
    """What transformers' `apply_chat_template` gives. The variables must be JSON data.

    It is an error if the template never reads one of those that are `needed`.
    """
    try:
        request = json.dumps([list(map(str, sys.path)), template, variables, needed]).encode()
    except (TypeError, ValueError) as error:
        raise PippinError(
            f"Messages and template arguments must be plain data, such as text: {error}."
        ) from None
    command = [sys.executable, "-I", str(Path(__file__).with_name("template_worker.py"))]
    pipe = subprocess.PIPE
    worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
    with worker, ThreadPoolExecutor(1) as pool:
        try:
            answer = pool.submit(worker.communicate, request)
            while not wait([answer], timeout=0.01).done:
                _require_within_limits(worker.pid)
        finally:
            worker.kill()
    rendered, complaint = (each.decode(errors="surrogateescape") for each in answer.result())
    if worker.returncode == UNREAD:
        raise PippinError(
            f"There is no generation option {rendered}, and this model's chat template has no such"
            " variable. Check the spelling, or use a model that was made for it."
        )
    if worker.returncode:
        raise PippinError(f"The chat template refuses these messages: {complaint.strip()[:1000]}")
    if len(rendered) > _MOST_ADDED + 4 * len(request):
        raise PippinError(f"The chat template writes {len(rendered):,} characters. {_CURE}")
    return rendered


def _require_within_limits(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if sum(process.cpu_times()[:2]) > MOST_SECONDS:
            raise PippinError(f"The chat template does not end within {MOST_SECONDS} s. {_CURE}")
        if process.memory_info().rss > MOST_BYTES:
            raise PippinError(f"The chat template takes over {MOST_BYTES // 10**6} MB. {_CURE}")
