import socket

import pytest

from outrider.cluster.serve.bootstrap.head import claim_port
from outrider.configs.errors import ConfigError


def test_a_port_is_claimed_at_every_address_until_the_claim_is_closed():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with claim_port("127.0.0.1", port):
        for host in ("127.0.0.1", "127.0.0.2"):
            with pytest.raises(ConfigError, match=f"another Outrider has port {port}"):
                claim_port(host, port)
    claim_port("127.0.0.2", port).close()
