"""How a request to a server goes wrong."""

from harness.errors import HarnessError
from harness.triage.cause import Cause

# Of a long answer, the end matters most: a traceback has its exception there.
_HEAD, _TAIL = 300, 1200


class ServerFault(HarnessError):
    """The server died, froze or never came up. It is gone, and every later request raises this again."""

    def __init__(self, message: str, cause: Cause | None = None) -> None:
        super().__init__(message)
        self.cause = cause


class RequestFailed(HarnessError):
    """A live server answered with an error status."""

    def __init__(self, path: str, status: int, body: str) -> None:
        shown = body.strip()
        if len(shown) > _HEAD + _TAIL:
            shown = f"{shown[:_HEAD]} [...] {shown[-_TAIL:]}"
        super().__init__(f"{path} answered HTTP {status}: {shown}")
        self.status = status
        self.body = body


class NotFinite(RequestFailed, AssertionError):
    """The server could not write its answer as JSON. The engine computed it wrongly, so the check fails."""

    def __str__(self) -> str:
        return f"The model computed NaN or infinite logprobs. {super().__str__()}"


def request_error(path: str, status: int, body: str) -> RequestFailed:
    """Return the error for an HTTP answer with an error status."""
    if "Out of range float values are not JSON compliant" in body:
        return NotFinite(path, status, body)
    return RequestFailed(path, status, body)
