"""A page as a browser would parse it."""

import re
from dataclasses import dataclass, field
from html.parser import HTMLParser

_EMPTY = {"br", "meta", "wbr"}
TAGS = _EMPTY | set(
    """a b body caption code dd details div dl dt figcaption figure footer h1 h2 h3 head header html li main
    nav p pre section small span style summary table td th thead title tr ul clippath defs g path rect svg
    text use""".split()  # noqa: SIM905
)


@dataclass
class Node:
    tag: str
    attributes: dict = field(default_factory=dict)
    children: list = field(default_factory=list)

    @property
    def raw(self):
        return "".join(child if isinstance(child, str) else child.raw for child in self.children)

    @property
    def text(self):
        return " ".join(self.raw.split())

    def all(self, tag=None, css_class=None):
        found = []
        for child in self.children:
            if isinstance(child, Node):
                classes = child.attributes.get("class", "").split()
                if tag in (None, child.tag) and css_class in (None, *classes):
                    found.append(child)
                found += child.all(tag, css_class)
        return found

    def section(self, heading):
        (found,) = [each for each in self.all("section") if each.all("h2")[0].text.startswith(heading)]
        return found

    def rows(self):
        """The cells of the first table, by the first of each row."""
        cells = [
            [cell for cell in row.children if isinstance(cell, Node)]
            for row in self.all("table")[0].all("tr")
        ]
        return {row[0].text: [cell.text for cell in row[1:]] for row in cells}


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Node("document")]

    def handle_starttag(self, tag, attrs):
        node = Node(tag, dict(attrs))
        self.open[-1].children.append(node)
        if tag not in _EMPTY:
            self.open.append(node)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)

    def handle_comment(self, data):
        raise AssertionError(f"a comment: {data}")


def parse(html):
    """The page, once it has proved well formed, free of scripts, and in need of nothing outside itself."""
    parser = _Parser()
    parser.feed(html)
    parser.close()
    (page,) = parser.open
    nodes = page.all()
    assert {node.tag for node in nodes} <= TAGS
    ids = [node.attributes["id"] for node in nodes if "id" in node.attributes]
    assert len(ids) == len(set(ids))
    for name, value in (pair for node in nodes for pair in node.attributes.items()):
        assert not name.startswith("on") and name != "src"
        links = (
            [value]
            if name == "href"
            else re.findall(r"url\((.*?)\)", value) * (name in ("style", "clip-path"))
        )
        assert all(link[0] == "#" and link[1:] in ids for link in links)
    (style,) = page.all("style")
    assert "url(" not in style.raw and "@import" not in style.raw
    return page
