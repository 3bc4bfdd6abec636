"""A rank's loop: launch each plan as it arrives, and send each result as soon as it is there."""

from collections import deque

import zmq

from ..workers.messages import StepPlan
from ..workers.worker import LaunchedStep, Worker
from .scheduler import MAX_IN_FLIGHT
from .wire import Channel, Endpoints, has_message, open_socket


def run_rank(worker: Worker, endpoints: Endpoints) -> None:
    router = Channel(open_socket(zmq.Context(), zmq.PAIR), StepPlan)
    router.socket.connect(endpoints.steps)
    launched: deque[LaunchedStep] = deque()
    # With one step running, either its result or the next plan may come first, so this spins.
    while True:
        if launched and (len(launched) == MAX_IN_FLIGHT or launched[0].is_done()):
            router.send(launched.popleft().result())
        elif not launched or has_message(router.socket):
            launched.append(worker.launch(router.receive()))
