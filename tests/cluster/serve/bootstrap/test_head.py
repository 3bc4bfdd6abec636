import socket

import pytest

from outrider.cluster.serve.bootstrap.head import claim_port
from outrider.configs.errors import ConfigError


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def test_a_port_is_claimed_at_every_address_until_the_claim_ends(port):
    with claim_port("127.0.0.1", port):
        for host in ("127.0.0.1", "127.0.0.2"):
            with pytest.raises(ConfigError, match=f"another Outrider has port {port}"):
                claim_port(host, port).__enter__()
    with claim_port("127.0.0.2", port):
        pass


def test_a_claimed_port_is_taken_for_all_but_the_api_servers(port):
    address = ("127.0.0.1", port)
    with claim_port(*address):
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(address)
        with (
            socket.create_server(address, reuse_port=True),
            socket.create_server(address, reuse_port=True),
        ):
            socket.create_connection(address).close()
