"""Environment variables that hold for a block."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_lock = threading.RLock()
"""Or a thread would take another's variables for the user's, and put those back."""


@contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    """For a library that takes its settings only from the environment. They are then put back."""
    with _lock:
        before = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value
