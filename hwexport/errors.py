"""The failures that a user can act on. Each carries its exit code."""

from dataclasses import dataclass


class Error(Exception):
    """A failure whose message gives the cause and the way out."""

    exit_code = 2


class TargetError(Error):
    """A speed or size that cannot be met, or exported files that do not work."""

    exit_code = 1


class InputError(Error):
    """A bad model, data file or option."""

    exit_code = 2


class ToolError(Error):
    """A missing tool or device."""

    exit_code = 3


@dataclass(frozen=True)
class Problem:
    node: str
    operator: str
    cause: str


class Refusal(InputError):
    """A model with nodes that cannot be compiled."""

    def __init__(self, problems: list[Problem], cut: list[str]) -> None:
        self.problems = problems
        self.cut = cut
        lines = [f"{len(problems)} part(s) of the model cannot be compiled:"]
        lines += [f"  {p.node!r} ({p.operator}): {p.cause}" for p in problems]
        if cut:
            lines.append(f"To export what comes before, add: --outputs {','.join(cut)}")
        else:
            lines.append("docs/operators.md tells what is supported.")
        super().__init__("\n".join(lines))
