"""The errors that are meant for people: each has a message that names the cause."""

from typing import Literal

ErrorCode = Literal["invalid", "too_large", "overloaded", "timeout", "cancelled", "failed"]


class MutoscopeError(Exception):
    """Something that the user or the operator can put right."""


class Behind(MutoscopeError):
    """A store has yet to get what was asked of it. A replica may have it, or it soon will."""


class Damaged(MutoscopeError):
    """A stored file is not as it was written."""


class Expired(MutoscopeError):
    """A table's retention has dropped the version that was asked for."""


class JobError(MutoscopeError):
    """A job ended without a video. `retry_after_s` is set when trying again may work."""

    def __init__(self, code: ErrorCode, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.retry_after_s = retry_after_s
        self.job_id: str | None = None

    @classmethod
    def cancelled(cls, retry_after_s: float | None = None) -> "JobError":
        return cls("cancelled", "The job was cancelled.", retry_after_s)

    @classmethod
    def timed_out(cls, timeout_s: float) -> "JobError":
        return cls("timeout", f"The job did not finish within {timeout_s:.3g} s.")
