"""Shows which run is training: with a bar if tqdm is installed, and else with a line for each."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any

# Takes a run's description, and returns the function to tell of the steps that it has taken.
Begin = Callable[[str], Callable[[int], Any]]


@contextlib.contextmanager
def shown(name: str, steps: int, *, is_on: bool) -> Iterator[Begin]:
    """The display for the runs of one optimizer."""
    if not (is_on and importlib.util.find_spec("tqdm")):

        def announce(run: str) -> Callable[[int], Any]:
            if is_on:
                print(f"{name}: {run}", file=sys.stderr, flush=True)
            return lambda _: None

        yield announce
        return

    from tqdm import tqdm

    with tqdm(total=steps, desc=name, unit="step") as bar:

        def restart(run: str) -> Callable[[int], Any]:
            bar.set_postfix_str(run, refresh=False)
            bar.reset()
            return bar.update

        yield restart
