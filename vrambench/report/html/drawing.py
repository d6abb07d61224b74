"""Matplotlib figures as SVG inside a page, or as picture files."""

import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple
from xml.etree import ElementTree

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# In a page these become the style sheet's variables, and so follow the reader's light or dark scheme.
INK, MUTED, RULE, PAPER = "#1b2430", "#5a6675", "#dde2e8", "#fffffe"
BLUE, RED, AMBER, GREEN = "#0b62a8", "#b3261e", "#9a6200", "#15703f"
_VARIABLES = {
    INK: "ink",
    MUTED: "muted",
    RULE: "rule",
    PAPER: "paper",
    BLUE: "accent",
    RED: "bad",
    AMBER: "tight",
    GREEN: "good",
}
_COLOUR = re.compile("|".join(_VARIABLES))
_REFERENCE = re.compile(r"^#([\w-]+)$|url\(#([\w-]+)\)")

WIDE_INCHES, NARROW_INCHES = 8.6, 3.5
_PICTURE: dict[str, Any] = {"dpi": 200, "facecolor": PAPER, "bbox_inches": "tight", "pad_inches": 0.2}
_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # a name may hold dollar signs
    "svg.fonttype": "none",
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": MUTED,
    "axes.facecolor": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "grid.color": RULE,
    "legend.frameon": False,
    "path.simplify": False,  # it could shave a spike
}


@dataclass(frozen=True, slots=True)
class Chart:
    """`draw` makes a figure that is so many inches wide. `name` is unique within a page."""

    name: str
    description: str
    draw: Callable[[float], Figure]


def new_axes(width: float, height: float) -> tuple[Figure, Axes]:
    """A figure of one plot, which makes room for its own labels."""
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.add_subplot()


def is_narrow(width: float) -> bool:
    """Whether a figure is for a phone."""
    return width <= NARROW_INCHES


@contextmanager
def _styled(salt: str) -> Iterator[None]:
    """Our style over the defaults, whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", _STYLE | {"svg.hashsalt": salt}]), warnings.catch_warnings():
        # The browser sets the text, and has fonts that matplotlib lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def picture(chart: Chart, kind: str) -> bytes:
    """An `svg` or `png` file. It has its own background, so that it can stand on any other."""
    stream = io.BytesIO()
    metadata = {"Creator": None, "Date": None} if kind == "svg" else {"Software": None}
    with _styled(chart.name):
        figure = chart.draw(WIDE_INCHES)
        figure.savefig(stream, format=kind, metadata=metadata, **_PICTURE)
    return stream.getvalue()


def responsive(chart: Chart) -> Markup:
    """The chart twice, since a wide one scaled down to a phone cannot be read. The style sheet shows one."""
    return inline(chart, WIDE_INCHES, "wide") + inline(chart, NARROW_INCHES, "narrow")


def inline(chart: Chart, width: float = NARROW_INCHES, css_class: str = "panel") -> Markup:
    """The chart as an `<svg>` element."""
    root = ElementTree.fromstring(_svg(chart, width, css_class))
    _fit_for_a_page(root)
    root.attrib = {
        "viewBox": root.attrib["viewBox"],
        "class": css_class,
        "role": "img",
        "aria-label": chart.description,
    }
    return Markup(ElementTree.tostring(root, encoding="unicode"))


def _svg(chart: Chart, width: float, css_class: str) -> bytes:
    stream = io.BytesIO()
    with _styled(f"{chart.name}-{css_class}"):
        chart.draw(width).savefig(stream, format="svg", facecolor="none")
    return stream.getvalue()


def _fit_for_a_page(root: ElementTree.Element) -> None:
    """Drop the namespaces, and the ids and style rules that would clash with another chart's."""
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
    values = (value for element in root.iter() for value in element.attrib.values())
    used = {found[1] or found[2] for found in map(_REFERENCE.search, values) if found}
    for element in list(root.iter()):
        element[:] = [child for child in element if child.tag not in ("metadata", "style")]
        element.tail = None
        if element.tag != "text":
            element.text = None
        if element.get("id") not in used:
            element.attrib.pop("id", None)
        if style := element.get("style"):
            style = re.sub(r"font-family: [^;]*(; )?", "", style)
            element.set("style", _COLOUR.sub(lambda found: f"var(--{_VARIABLES[found[0]]})", style))


def ink_on(colour: str) -> str:
    """Black or white, whichever reads better on a colour such as `#0072b2`."""
    red, green, blue = ((int(colour[at : at + 2], 16) / 255) ** 2.2 for at in (1, 3, 5))
    return "#000000" if 0.2126 * red + 0.7152 * green + 0.0722 * blue > 0.18 else "#ffffff"


class Pen(NamedTuple):
    """`sign` is the marker as a character, for the key."""

    colour: str
    marker: str
    sign: str


_PENS = (
    Pen("#c98a00", "v", "\N{BLACK DOWN-POINTING TRIANGLE}"),
    Pen("#cc79a7", "^", "\N{BLACK UP-POINTING TRIANGLE}"),
    Pen("#8a8a8a", "s", "\N{BLACK SQUARE}"),
    Pen("#009e73", "D", "\N{BLACK DIAMOND}"),
    Pen("#1f86cf", "*", "\N{BLACK STAR}"),
    Pen("#8f6fd0", "<", "\N{BLACK LEFT-POINTING TRIANGLE}"),
    Pen("#d55e00", "P", "\N{HEAVY GREEK CROSS}"),
)


def pens_for(names: Iterable[str]) -> dict[str, Pen]:
    """A pen for each name, in the order in which they first come."""
    return dict(zip(dict.fromkeys(names), cycle(_PENS), strict=False))
