"""The signals that the launcher catches while it runs a job."""

import contextlib
import signal
from collections.abc import Callable, Iterator

#: These end the job for good.
STOP = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
#: These are passed on to the ranks.
RELAYED = (signal.SIGUSR1, signal.SIGUSR2)


class Received:
    """The signals that have come, in order. They are kept from one start of a job to the next."""

    def __init__(self) -> None:
        self.stops: list[int] = []
        self.to_relay: list[int] = []

    def add(self, number: int, frame: object) -> None:
        (self.to_relay if number in RELAYED else self.stops).append(number)


@contextlib.contextmanager
def catching(handler: Callable[[int, object], None]) -> Iterator[None]:
    numbers = [*STOP, *RELAYED]
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        numbers.remove(signal.SIGHUP)
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)
