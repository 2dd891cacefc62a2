import errno
import json
import socket

import aiohttp
import pytest
from google.auth.exceptions import RefreshError

from jaxllama.checkpoint.faults import unreadable
from jaxllama.common.errors import RunError


def wrapped(cause):
    error = ValueError("could not restore")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "cause",
    [
        OSError("Forbidden: b/bucket"),
        OSError(errno.ESTALE, "Stale file handle"),
        socket.gaierror(-3, "no name"),
        aiohttp.ServerDisconnectedError(),
        RefreshError("expired"),
        MemoryError(),
        ValueError("FAILED_PRECONDITION: cannot open [OS error 24: Too many open files]"),
    ],
    ids=repr,
)
def test_trouble_on_the_way_to_a_checkpoint_is_not_damage(cause):
    with pytest.raises(RunError, match="left as it is"):
        unreadable("run/6", wrapped(cause))


@pytest.mark.parametrize(
    "cause", [FileNotFoundError("x"), ValueError("DATA_LOSS: bad crc"), json.JSONDecodeError("x", "", 0), KeyError("x")]
)
def test_what_is_missing_or_malformed_is(cause):
    assert unreadable("run/6", wrapped(cause)).startswith(f"cannot be read ({type(cause).__name__}")
