"""Recognizes the faults that pass by themselves: a server or a network that is down, or a host that was preempted."""

import re
import socket

_CLIENTS = re.compile(r"(aiohttp|botocore|gcsfs|google|grpc|http(core|x)\d*|huggingface_hub|requests|urllib3)\b")
# JAX and TensorStore have one exception for everything, and put the status in its message.
_STATUS = re.compile(r"\b(UNAVAILABLE|DEADLINE_EXCEEDED):")


def is_from_a_client(error: BaseException) -> bool:
    """Whether a library that talks to servers raised it."""
    return bool(_CLIENTS.match(type(error).__module__))


def is_outage(error: BaseException | None) -> bool:
    """Whether `error`, or any of its causes, is one."""
    if error is None:
        return False
    if isinstance(error, ConnectionError | TimeoutError | socket.gaierror) or _STATUS.search(str(error)):
        return not isinstance(error, BrokenPipeError)  # which is a closed log
    if is_from_a_client(error):
        codes = (getattr(getattr(error, "response", error), name, None) for name in ("status", "status_code", "code"))
        if code := next((code for code in codes if isinstance(code, int)), None):
            return code in (408, 429) or code >= 500
        if re.search(
            "Connect|Disconnect|Timeout|Proxy|RemoteProtocol|ReadError|WriteError|Payload", type(error).__name__
        ):
            return True
    return is_outage(error.__cause__)
