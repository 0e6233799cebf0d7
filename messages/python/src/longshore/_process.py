"""Keeps the client out of the way of the program that uses it."""

import os
import random

from ._errors import BrokerError

# The program may have seeded the shared generator, and relies on its sequence.
chance = random.SystemRandom()


class Process:
    """The process that made a client. A forked child has its socket, but not its threads."""

    def __init__(self) -> None:
        self._id = os.getpid()

    def is_this_one(self) -> bool:
        return os.getpid() == self._id

    def require(self) -> None:
        if not self.is_this_one():
            raise BrokerError(
                "this client belongs to the process that this one was forked from; "
                "call connect() or local() again in each process"
            )
