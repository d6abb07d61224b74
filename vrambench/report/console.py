"""The terminal, set up so that users' text is shown as text."""

from collections.abc import Iterable

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment

from vrambench.files.text import printable

__all__ = ["console", "printable"]


class _PrintableConsole(Console):
    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            plain = segment.control or segment.text.isprintable()
            yield segment if plain else Segment(printable(segment.text), segment.style)


def console(*, stderr: bool = False) -> Console:
    """A console that obeys no markup, emoji code or control character; style with `rich.text.Text`."""
    return _PrintableConsole(markup=False, emoji=False, highlight=False, stderr=stderr)
