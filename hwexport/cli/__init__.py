"""The command line. A failure ends in a message and an exit code, never in a traceback."""

import gc
import json
import logging
import sys

from hwexport import progress
from hwexport.cli import interrupts, output
from hwexport.cli.commands import app
from hwexport.errors import Error, InputError


def _fail(message: str, code: int) -> None:
    print(f"error: {message}", file=sys.stderr)
    if "--json" in sys.argv:
        print(json.dumps({"error": message}))
    sys.exit(code)


def main() -> None:
    gc.set_threshold(1_000_000)  # graphs, plans and netlists are many small objects that last
    interrupts.catch_signals()
    progress.log_slow_work()
    if {"-h", "--help", "--version"}.isdisjoint(sys.argv):
        from hwexport.tools.libraries import load_cxx_runtime

        load_cxx_runtime()
    logging.getLogger("hwexport").addHandler(output.collected)
    try:
        app(prog_name="hwexport")
    except interrupts.Interrupted as stop:
        _fail("Interrupted.", stop.exit_code)
    except Error as error:
        _fail(str(error), error.exit_code)
    except OSError as error:  # such as a full disk under the cache or the temporary folder
        place = error.filename or "A file"
        _fail(
            f"{place} cannot be used: {error.strerror}. Check the disk's space and permissions, or "
            "set TMPDIR and XDG_CACHE_HOME.",
            InputError.exit_code,
        )
    except MemoryError:
        _fail(
            "There is not enough memory. Use fewer samples, or a smaller --shape.",
            InputError.exit_code,
        )
