"""Tells a damaged checkpoint from trouble with the machine or the network, which must not cost a good one."""

import re

from jaxllama.common.errors import RunError
from jaxllama.common.outages import is_from_a_client

_MISSING = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
# TensorStore raises ValueError for everything, with the status and the system's words in the message.
_PASSING_STATUS = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED|ABORTED|CANCELLED|"
    "Input/output error|Stale file handle|Too many open files|not connected|timed out|unreachable"
)


def _root(error: BaseException) -> BaseException:
    return _root(error.__cause__) if error.__cause__ else error


def first_cause(error: BaseException) -> str:
    message = " ".join(str(_root(error)).split()).partition(" [")[0]  # TensorStore appends its whole spec in brackets
    return f"{type(_root(error)).__name__}: {message[:400]}"


def _is_passing(error: BaseException) -> bool:
    if isinstance(error, _MISSING):
        return False
    return (
        isinstance(error, OSError | MemoryError)
        or type(error).__module__.partition(".")[0] in ("jax", "jaxlib")
        or is_from_a_client(error)
        or bool(_PASSING_STATUS.search(str(error)))
        or bool(error.__cause__ and _is_passing(error.__cause__))
    )


def unreadable(path: str, error: BaseException) -> str:
    """Describes the damage that `error` shows, or raises if it shows none."""
    if _is_passing(error):
        raise RunError(f"cannot load {path} now ({first_cause(error)}); it is left as it is, so try again") from error
    return f"cannot be read ({first_cause(error)})"
