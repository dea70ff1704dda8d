"""Tables as lines of text, for the summaries in a terminal."""

from collections.abc import Iterator, Sequence

_BRIEF_ROWS = 8


def cell(number: float | None, style: str) -> str:
    return "" if number is None else format(number, style)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], words: int) -> Iterator[str]:
    """The first `words` columns are set left and the others right. Empty columns are dropped."""
    padded = [
        [(text.ljust if index < words else text.rjust)(max(map(len, column))) for text in column]
        for index, column in enumerate(zip(header, *rows))
        if any(column[1:])
    ]
    yield from ("  ".join(line).rstrip() for line in zip(*padded))
    if rows:
        yield ""


def layer_table(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    ranks: Sequence[tuple[float, float]],
    brief: bool,
) -> Iterator[str]:
    """With `brief`, a long table keeps only the rows of the highest ranks, in their order."""
    if brief and len(rows) > _BRIEF_ROWS + 2:
        kept = sorted(sorted(range(len(rows)), key=ranks.__getitem__, reverse=True)[:_BRIEF_ROWS])
        rest = [f"and {len(rows) - len(kept)} more layers", *[""] * (len(header) - 1)]
        rows = [*(rows[index] for index in kept), rest]
    return table(header, rows, 2)
