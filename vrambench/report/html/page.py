"""A page: a template with its values, and how it is written to a file."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from vrambench._version import __version__
from vrambench.errors import InputError
from vrambench.files.atomic import write_bytes
from vrambench.report.html import drawing, text
from vrambench.report.html.drawing import Chart

Kind = Literal["forecast", "run", "study", "benchmark"]

_PICTURES = (".svg", ".png")


@dataclass(frozen=True, slots=True)
class Page:
    """The kind names the template. `picture` is a forecast's stage chart, made to stand alone."""

    kind: Kind
    title: str
    values: dict[str, Any] = field(default_factory=dict)
    picture: Chart | None = None


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=lambda value: (Markup if isinstance(value, Markup) else str)(text.plain(str(value))),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        function.__name__: function
        for function in (
            *(text.number, text.share, text.gib, text.duration, text.breakable),
            *(drawing.responsive, drawing.inline, drawing.ink_on),
        )
    }
    environment.globals |= {"version": __version__, "SIGNS": text.SIGNS, "TONES": text.TONES}
    return environment


def render(page: Page) -> str:
    """The page's HTML. The same page always gives the same text."""
    template = _environment().get_template(f"{page.kind}.html")
    return template.render(kind=page.kind, title=page.title, **page.values)


def write_page(page: Page, path: Path) -> None:
    """Write the HTML; or, to a name that ends in `.svg` or `.png`, the picture alone."""
    suffix = path.suffix.lower()
    if suffix not in _PICTURES:
        content = render(page).encode()
    elif page.picture:
        content = drawing.picture(page.picture, suffix[1:])
    else:
        raise InputError(
            f"only a forecast can be written as {suffix}; for a {page.kind}, name an .html file."
        )
    write_bytes(path, content)
