"""Runs `outrider serve` as a user would, on a free loopback port."""

import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import openai
import psutil

from outrider.cluster.serve.bootstrap.processes import kill

COMMAND = [sys.executable, "-m", "outrider.cli"]


def free_port():
    """Between Ray's ports and the kernel's, which any socket may take while a server starts."""
    while True:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(20_000, 30_000)))
            return probe.getsockname()[1]


def wait_until(condition, seconds=20, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return value


class Endpoint:
    def __init__(self, port, host="127.0.0.1", key=None):
        self.port, self.url = port, f"http://{host}:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0)
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}

    def call(self, path, body=None, headers=None):
        """Returns the status and the reply, parsed if it is JSON. A `body` makes it a POST."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            headers = self.headers if headers is None else headers
            request = urllib.request.Request(self.url + path, data, headers)
            response = urllib.request.urlopen(request, timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
            is_json = response.headers.get_content_type() == "application/json"
            return response.status, json.loads(text) if is_json else text

    def info(self):
        return self.call("/server_info")[1]

    def send(self, path, body):
        """Sends a request and returns its socket, so that the test chooses when to disconnect."""
        data = json.dumps(body).encode()
        connection = socket.create_connection(("127.0.0.1", self.port))
        headers = self.headers | {"Host": "localhost", "Content-Length": len(data)}
        lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        head = "\r\n".join([*lines, "", ""])
        connection.sendall(head.encode() + data)
        return connection


class Server(Endpoint):
    def __init__(self, folder, *flags, command=COMMAND, key=None):
        super().__init__(free_port(), key=key)
        self.log = folder / "server.log"
        self._seen = set()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "serve", "--port", str(self.port), *map(str, flags)],
                cwd=folder,
                env=os.environ | ({"OUTRIDER_API_KEY": key} if key else {}),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill(self.processes())
        self.process.wait()

    def wait_until_ready(self):
        def is_ready():
            assert self.process.poll() is None, self.log.read_text()
            return "is ready" in self.log.read_text()

        wait_until(is_ready, 240)
        self.processes()
        return self

    def processes(self):
        """The live processes among all that the server has been seen to start."""
        if self.process.poll() is None:
            root = psutil.Process(self.process.pid)
            self._seen |= {root, *root.children(recursive=True)}
        alive = []
        for process in self._seen:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive
