"""The host's side of loading a memory image over the serial link. See docs/boards.md."""

import zlib
from collections.abc import Callable

from hwexport.errors import ToolError
from hwexport.progress import working
from hwexport.targets.hdl.boards.protocol import MEMORY_REQUEST, WORD_BYTES, MemoryCommand

PAGE_BYTES = 8192
"""The unit in which the memory is compared with the image, and sent."""

Exchange = Callable[[bytes, int, Callable[[int], None]], bytes]
"""Sends bytes to the loader, receives so many, and reports the bytes that have moved."""


def memory_request(command: MemoryCommand, start: int, data: bytes) -> bytes:
    words = start // WORD_BYTES, len(data) // WORD_BYTES
    header = MEMORY_REQUEST.pack(command, *words, zlib.crc32(data))
    return header + data if command == MemoryCommand.STORE else header


def load_image(image: bytes, exchange: Exchange) -> None:
    """Send the pages that the board lacks, which may be none, and have it release the core."""
    image += bytes(-len(image) % WORD_BYTES)
    pages = [(at, image[at : at + PAGE_BYTES]) for at in range(0, len(image), PAGE_BYTES)]
    release = memory_request(MemoryCommand.RELEASE, 0, image)

    def send(label: str, requests: bytes, answers: int) -> bytes:
        with working(label, len(requests) + answers) as advance:
            return exchange(requests, answers, advance)

    if send("Checking the board's memory", release, 1)[0]:
        return
    checks = b"".join(memory_request(MemoryCommand.CHECK, *page) for page in pages)
    found = send("Comparing the board's memory", checks, len(pages))
    missing = (page for page, is_there in zip(pages, found) if not is_there)
    stores = b"".join(memory_request(MemoryCommand.STORE, *page) for page in missing)
    if not send("Loading the weights", stores + release, 1)[0]:
        raise ToolError(
            "The board's DRAM does not hold what was written to it, so the core was not started. "
            "Check the board's power, or export again with a lower --clock."
        )
