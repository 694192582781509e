"""Ctrl-C. This module imports nothing slow, so that it is in place before JAX loads."""

import os
import signal
from collections.abc import Callable
from typing import Any


def exit_on_interrupt(message: Callable[[], str] = lambda: "Interrupted.") -> Any:
    """Makes Ctrl-C print `message()` and end the process. Returns the handler that it replaces.

    A KeyboardInterrupt would not do. Python drops one that is raised inside a callback of the
    garbage collector, such as JAX's, and an import may turn it into an ImportError.
    """

    def stop(number: int, _: Any) -> None:
        os.write(2, f"{message()}\n".encode())
        os._exit(128 + number)

    return signal.signal(signal.SIGINT, stop)
