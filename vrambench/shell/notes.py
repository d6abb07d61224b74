"""The sentences that tell the user what was assumed."""

from vrambench.errors import first_few


class Notes:
    """Notes of one kind share a sentence, so that a loop or a long script cannot flood the output."""

    def __init__(self) -> None:
        self._subjects: dict[str, dict[object, None]] = {}

    def gather(self, sentence: str, subject: object) -> None:
        """Add a subject to the sentence, which has `{}` where its subjects go."""
        self._subjects.setdefault(sentence, {})[subject] = None

    def add(self, sentence: str) -> None:
        self._subjects.setdefault(sentence, {})

    def sentences(self) -> tuple[str, ...]:
        return tuple(
            sentence.replace("{}", first_few(subjects, 8)) if subjects else sentence
            for sentence, subjects in self._subjects.items()
        )


def excerpt(source: str) -> str:
    """A piece of the script, short enough to quote in a message."""
    flat = " ".join(source[:200].replace("\\\n", " ").split())
    return flat if len(flat) <= 70 else flat[:69] + "…"
