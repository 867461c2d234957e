"""The ways in which a command ends early with a message instead of a traceback."""


class TercetError(Exception):
    """A failure that its message explains in full."""

    status = 1


class UserError(TercetError):
    """A mistake in flags, files or models. The message names the cause and the fix."""

    status = 2


class StoppedError(TercetError):
    """A signal asked the run to stop, and it did."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.status = 128 + signal_number


def first_line(error: BaseException) -> str:
    """The part of a library's error that is worth repeating."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
