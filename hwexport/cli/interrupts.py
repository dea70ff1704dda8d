"""On SIGINT, SIGTERM or SIGHUP, kills the child processes and raises `Interrupted`."""

import signal
from contextlib import suppress
from types import FrameType


class Interrupted(BaseException):
    """Not an `Exception`, so nothing swallows it. Unwinding removes half-written files."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


def _stop_descendants() -> None:
    """A signal sent to this process alone would leave, say, a compiler under `make` running."""
    import psutil

    with suppress(psutil.Error):
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


def catch_signals() -> None:
    def stop(number: int, _: FrameType | None) -> None:
        _stop_descendants()
        raise Interrupted(number)

    for name in "SIGINT", "SIGTERM", "SIGHUP":
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
