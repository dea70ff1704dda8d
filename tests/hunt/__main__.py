"""./dev hunt [FIRST [COUNT [c]]]: checks the cases of these seeds, and shrinks those that fail.

With `c`, only the C target is checked.
"""

import logging
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from hwexport.tools.libraries import load_cxx_runtime

FOUND = Path(__file__).with_name("found")
_CPU_SECONDS = 600


def _give_up(*_):
    raise TimeoutError(f"no end after {_CPU_SECONDS} s")


def main(first=0, count=2100, only=None):
    load_cxx_runtime()  # before NumPy, or the validation layer cannot load
    from hwexport.frontend.call import LOWERINGS
    from tests.hunt import streams, training
    from tests.hunt.cases import draw
    from tests.hunt.checks import Failure, check
    from tests.hunt.shrink import shrink

    logging.getLogger("hwexport").addHandler(logging.NullHandler())
    signal.signal(signal.SIGPROF, _give_up)
    tally = Counter()
    unseen = {name for _, name in LOWERINGS}
    for seed in range(first, first + count):
        print(seed, end=" ", flush=True)  # first, since a driver's crash leaves no other trace
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS, _CPU_SECONDS)
        with tempfile.TemporaryDirectory() as work:
            case = draw(seed)
            note = ""
            unseen -= {node.op_type for node in case.model.graph.node}
            try:
                outcome = check(case, Path(work), only)
            except Failure as failure:
                small, cause = shrink(case, failure, Path(work))
                small.save(path := FOUND / f"seed{seed}.npz")
                outcome = ["failed"]
                note = f"{cause}\n{small}\nIt is now the test case {path}."
            if seed % streams.EVERY == 1:
                try:
                    outcome += streams.check(seed // streams.EVERY, Path(work), only)
                except Exception as error:
                    outcome.append("failed")
                    note += f"\nstreams.check({seed // streams.EVERY}, ...) raised {error!r}"
            if seed % training.EVERY == 2:
                try:
                    outcome += training.check(seed // training.EVERY, Path(work), only)
                except Exception as error:
                    outcome.append("failed")
                    note += f"\ntraining.check({seed // training.EVERY}, ...) raised {error!r}"
        tally.update(outcome)
        print(*outcome, note)
    print(", ".join(f"{number} {name}" for name, number in tally.items()))
    print("Operators in no model:", *sorted(unseen))
    return int("failed" in tally)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), *sys.argv[3:]))
