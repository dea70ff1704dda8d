"""Python packages that a plain install has only on some platforms, and how to get them elsewhere.

Each group is an extra in `pyproject.toml`.
"""

import os
import shlex
import subprocess
import sys
from importlib.util import find_spec

from hwexport.errors import ToolError


def install_line(requirement: str) -> str:
    """It names this Python, since another one's `pip` may come first on PATH."""
    words = [sys.executable, "-m", "pip", "install", requirement]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def require(extra: str, purpose: str, *modules: str) -> None:
    """Refuse `purpose` unless these top-level modules are installed. None is imported."""
    if missing := [name for name in modules if find_spec(name) is None]:
        raise ToolError(
            f"{purpose} needs {missing[0]}, which is not installed. Run:\n"
            f"  {install_line(f'hwexport[{extra}]')}"
        )
