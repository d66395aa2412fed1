"""The command line in a process of its own, which a test can kill, with the test's warm evaluator."""

import sys
import threading
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import Client, Listener
from unittest import mock


@contextmanager
def lending(evaluator):
    """Gives the start of the command line."""

    def answer(connection):
        with connection, suppress(EOFError, OSError):  # The command may have been killed.
            name, arguments, options = connection.recv()
            found = getattr(evaluator, name)
            connection.send(found(*arguments, **options) if callable(found) else found)

    def serve():
        while not ended.is_set():
            calls.append(threading.Thread(target=answer, args=[listener.accept()]))
            calls[-1].start()

    ended, calls = threading.Event(), []
    with Listener() as listener:
        server = threading.Thread(target=serve)
        server.start()
        try:
            yield [sys.executable, __file__, listener.address]
        finally:
            ended.set()
            Client(listener.address).close()
            server.join()
            for call in calls:
                call.join()


class Borrowed:
    def __init__(self, address):
        self._address = address

    def __getattr__(self, name):
        def call(*arguments, on_stage=None, **options):
            with Client(self._address) as connection:
                connection.send((name, arguments, options))
                return connection.recv()

        return call() if name in ("machine", "devices", "slots", "capacity") else call


if __name__ == "__main__":
    from kernelagent.cli import main

    borrowed = nullcontext(Borrowed(sys.argv.pop(1)))
    with mock.patch("kernelagent.sandbox.devices.opening.open_evaluator", return_value=borrowed):
        main()
