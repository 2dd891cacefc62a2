"""What real clients raise when a server on loopback fails."""

import contextlib
import socket
import threading

import pytest
from huggingface_hub.utils import get_session, hf_raise_for_status

from jaxllama.common.errors import UserError
from jaxllama.common.outages import is_outage
from jaxllama.data import files

FAULTS = [
    pytest.param(b"", True, id="hangs up"),
    *(
        pytest.param(
            b"HTTP/1.1 %d No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % code, code > 404, id=str(code)
        )
        for code in (403, 404, 429, 503)
    ),
]


@contextlib.contextmanager
def answering(reply):
    def serve():
        with contextlib.suppress(OSError):
            while True:
                with server.accept()[0] as connection:
                    connection.recv(2**16)
                    connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.getsockname()[1]}"
        finally:
            server.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(("reply", "passes"), FAULTS)
def test_a_web_source_that_is_down_is_not_called_missing(reply, passes):
    with answering(reply) as url, pytest.raises(UserError, match="cannot read" if passes else "no file") as raised:
        files.find(f"{url}/a.jsonl")
    assert is_outage(raised.value) == passes


@pytest.mark.parametrize(("reply", "passes"), FAULTS)
def test_the_hubs_client(reply, passes):
    with (
        answering(reply) as url,
        pytest.raises(Exception, match=r"\b[45]\d\d\b|disconnected") as raised,
    ):
        hf_raise_for_status(get_session().get(url))
    assert is_outage(raised.value) == passes
