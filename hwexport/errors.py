"""The failures that a user can act on. Each carries its exit code."""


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
