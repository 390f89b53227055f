"""Shows the current step of a long task on standard error."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich import progress
from rich.console import Console

T = TypeVar("T")
Advance = Callable[[int, int], None]
"""Takes the work done and the work in all."""


class Steps:
    def __init__(self, visible: bool = False) -> None:
        self._visible = visible

    @contextmanager
    def step(self, title: str) -> Iterator[Advance]:
        console = Console(stderr=True, markup=False)
        if self._visible and not console.is_terminal:
            console.print(f"{title}...")
        columns = "{task.description}", progress.BarColumn(), progress.TimeElapsedColumn()
        animated = self._visible and console.is_terminal
        with progress.Progress(
            *columns, console=console, transient=True, disable=not animated
        ) as bar:
            task = bar.add_task(title, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)

    def each(self, title: str, items: Iterable[T], total: int) -> Iterator[T]:
        """A step that goes through items."""
        with self.step(title) as advance:
            for done, item in enumerate(items, 1):
                yield item
                advance(done, total)
