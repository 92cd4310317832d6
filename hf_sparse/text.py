"""Tables and sizes for people to read."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], alignment: str = "<") -> str:
    """`alignment` has "<" or ">" for the first columns. The rest go to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = alignment.ljust(len(widths), ">")
    template = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    return "\n".join(template.format(*row).rstrip() for row in rows)


def readable_size(nbytes: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes} B"
