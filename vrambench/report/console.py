"""The terminal, set up so that users' text is shown as text, and the pieces that every report uses."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.text import Text

from vrambench.files.text import printable as printable

if TYPE_CHECKING:
    from rich.table import Table


class _PrintableConsole(Console):
    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            plain = segment.control or segment.text.isprintable()
            yield segment if plain else Segment(printable(segment.text), segment.style)


def console(*, stderr: bool = False) -> Console:
    """A console that obeys no markup, emoji code or control character; style with `rich.text.Text`."""
    return _PrintableConsole(markup=False, emoji=False, highlight=False, stderr=stderr)


def say(text: str, style: str = "") -> None:
    """A line that the terminal wraps, so that it can be copied and searched for whole."""
    console().print(printable(text), style=style, soft_wrap=True)


def print_list(title: str, sentences: Iterable[str], out: Console, style: str = "") -> None:
    """A titled list, or nothing if it is empty."""
    if listed := list(sentences):
        out.print(f"\n{title}", style="bold")
        for sentence in listed:
            out.print(f"  - {printable(sentence)}", style=style, soft_wrap=True)


def in_gib(mib: float | None, layout: str = ",.2f") -> str:
    """A measured size or an error, without the unit; a dash if it is unknown."""
    return amount(None if mib is None else mib / 1024, layout)


def percent(share: float | None) -> str:
    """A share, or a dash if it is unknown."""
    return "-" if share is None else f"{share:.1%}"


def amount(value: float | None, layout: str = ",.0f") -> str:
    """A number, or a dash if it is unknown."""
    return "-" if value is None else format(value, layout)


def alarming(count: int, text: str | None = None) -> Text:
    """A count that should be zero."""
    return Text(text or str(count), style="bold red" if count else "green")


def figure_table(
    title: str, headers: Sequence[str], rows: Iterable[Sequence[str | Text]], names_at: int = 0
) -> "Table":
    """A column of names, which alone may wrap, among columns of figures."""
    from rich import box
    from rich.table import Table

    table = Table(
        title=Text(title, style="bold") if title else None,
        title_justify="left",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=(0, 1, 0, 0),
        pad_edge=False,
    )
    for index, header in enumerate(headers):
        names = index == names_at
        table.add_column(header, justify="left" if names else "right", overflow="fold", no_wrap=not names)
    for row in rows:
        table.add_row(*row)
    return table
