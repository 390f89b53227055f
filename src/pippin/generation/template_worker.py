"""The script that `template.render` runs: a request on stdin, and the text on stdout.

It sets Jinja up as transformers does, whose import would add half a second to every turn.
Conversion checks that the two agree on the template.
"""

import json
import sys
from datetime import datetime
from typing import Any, NoReturn

UNREAD = 3
"""The exit status when the template does not read a variable, whose name is then on stdout."""


def render(template: str, variables: dict[str, Any], needed: list[str]) -> str:
    from jinja2 import TemplateError, ext, meta, nodes, sandbox, utils

    class Generation(ext.Extension):
        """Marks the assistant's words for training, and changes nothing here."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> nodes.Node:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(["name:endgeneration"], drop_needle=True))

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    class Namespace(utils.Namespace):
        """Holds no private name, through which a template could hook into Python's protocols."""

        def __init__(self, /, *args: Any, **kwargs: Any) -> None:
            super().__init__()
            for name, value in dict(*args, **kwargs).items():
                Namespace.__setitem__(self, name, value)

        def __setitem__(self, name: str, value: Any) -> None:
            if str(name).startswith("_"):
                refuse(f"the name {name} is unsafe")
            super().__setitem__(name, value)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=refuse,
        strftime_now=lambda form: datetime.now().strftime(form),
        namespace=Namespace,
        # The class itself would offer `dict.update`, around the sandbox.
        dict=lambda *args, **kwargs: dict(*args, **kwargs),
    )
    if needed and (
        unread := set(needed) - meta.find_undeclared_variables(environment.parse(template))
    ):
        print(min(unread), end="")
        sys.exit(UNREAD)
    return environment.from_string(template).render({"tools": None, "documents": None} | variables)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


if __name__ == "__main__":
    sys.path[:], template, variables, needed = json.load(sys.stdin.buffer)
    try:
        sys.stdout.buffer.write(
            render(template, variables, needed).encode(errors="surrogateescape")
        )
    except Exception as error:  # A template can raise anything that an expression can.
        sys.exit(str(error) or type(error).__name__)
