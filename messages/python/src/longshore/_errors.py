"""The client's exceptions."""

from ._events import Verdict

_FATES = {
    "removed": "The container was removed.",
    "pending": "The container is being removed.",
    "kept": "The container was kept.",
    "absent": "There is no container.",
}


class LongshoreError(Exception):
    """The base of every exception that the client defines."""


class JobFailed(LongshoreError):
    """The pool failed the job, or rejected it as invalid."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict)
        self.verdict: Verdict = verdict
        self.code: str = verdict.error.code if verdict.error else verdict.kind
        # The output itself stays out of tracebacks, since a command may print a secret.
        if verdict.setup:
            last = f".verdict.setup[{len(verdict.setup) - 1}]"
            self.add_note(f"The output is in this exception's {last}.stdout and {last}.stderr.")

    def __str__(self) -> str:
        message = f": {self.verdict.error.message}" if self.verdict.error else ""
        text = f"job {self.verdict.job_id} {self.verdict.kind} ({self.code}){message}"
        fate = _FATES.get(self.verdict.compensation or "")
        return f"{text.removesuffix('.')}. {fate}" if fate else text


class JobTooLarge(LongshoreError, ValueError):
    """The job does not fit into one message. Nothing was sent."""


class PoolNotFound(LongshoreError):
    """The broker has no queue for a pool."""


class BrokerError(LongshoreError):
    """`connect` or `local` failed, the broker refused a message, or the client is not usable."""


class SandboxLost(LongshoreError):
    """A sandbox's container went, or was killed, while it was still wanted."""


class CommandLost(LongshoreError):
    """A command has no result. It has run at most once, perhaps in part."""


class CallFailed(LongshoreError):
    """The pool cannot serve a call, and nothing has run. `code` says why."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code: str = code

    def __str__(self) -> str:
        return str(self.args[1])


class FileTooLarge(LongshoreError):
    """A file or a download is larger than was allowed."""
