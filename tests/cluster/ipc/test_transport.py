from contextlib import suppress

import zmq

from outrider.cluster.ipc.transport import Endpoint, listen, open_dealer


def test_only_who_has_the_key_is_heard():
    with zmq.Context() as context:
        server, endpoint = listen(context, zmq.ROUTER, "127.0.0.1")
        wrong = open_dealer(context, Endpoint(endpoint.address, zmq.curve_keypair()[0]))
        clients = [context.socket(zmq.DEALER), wrong, open_dealer(context, endpoint)]
        for number, client in enumerate(clients):
            client.connect(endpoint.address)
            with suppress(zmq.Again):  # one that has been refused already has no queue
                client.send(bytes([number]), zmq.DONTWAIT)
        assert server.recv_multipart()[1] == bytes([2])
        assert not server.poll(300)
        context.destroy(linger=0)
