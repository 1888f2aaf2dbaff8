"""How a request to a server goes wrong."""

from harness.diagnose.triage import Cause
from harness.errors import HarnessError
from harness.terminal import printable

# Of a long answer, the end matters most: a traceback has its exception there.
_HEAD, _TAIL = 300, 1200
_NOT_FINITE = "Out of range float values are not JSON compliant"


class ServerFault(HarnessError):
    """The server died, froze or never came up. It is gone, and every later request raises this again."""

    def __init__(self, message: str, cause: Cause | None = None) -> None:
        super().__init__(message)
        self.cause = cause

    @property
    def is_infrastructure(self) -> bool:
        """Return whether the host is to blame, so that another try may work."""
        return self.cause is not None and self.cause.kind == "infrastructure"


class RequestFailed(HarnessError):
    """A live server answered with an error status."""

    def __init__(self, path: str, status: int, body: str) -> None:
        super().__init__(path, status, body)
        self.path = path
        self.status = status
        self.body = body
        self.notes: list[str] = []  # what the server's log says about it

    def __str__(self) -> str:
        shown = self.body.strip()
        if len(shown) > _HEAD + _TAIL:
            shown = f"{shown[:_HEAD]} [...] {shown[-_TAIL:]}"
        message = f"{self.path} answered HTTP {self.status}: {shown}"
        if _NOT_FINITE in self.body:
            message = f"The model computed NaN or infinite logprobs. {message}"
        return printable("\n".join([message, *self.notes]))


class EngineFailed(RequestFailed, AssertionError):
    """The error status is the engine's own fault, so the check fails, and the fault can be bisected."""


def request_error(path: str, status: int, body: str) -> RequestFailed:
    """Return the error for an HTTP answer with an error status."""
    if _NOT_FINITE in body:
        return EngineFailed(path, status, body)
    return RequestFailed(path, status, body)
