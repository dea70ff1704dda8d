"""What the targets that can train have in common: their runner, and checkpoints in C."""

from importlib import resources


def c_source(name: str) -> str:
    """A part that both C hosts hold: `storage.inc`, `crc32.inc` or `checkpoint.inc`."""
    return (resources.files(__name__) / name).read_text("utf-8")
