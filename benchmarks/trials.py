"""Training runs on the demo's transformer, each made once and written to a log."""

import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks import search
from benchmarks.entrants import Entrant
from optim_transforms._compare.trainer import Point
from optim_transforms.demo import text, training, transformer
from optim_transforms.demo.training import Contender

TUNING_SEED = 0


class Trials:
    """The runs at one width. A run that is in `log` already is not made again."""

    def __init__(self, width: int, log: Path) -> None:
        self._width, self._log, self._corpus = width, log, text.split(text.python_manual())
        log.touch()

    def run(
        self, contender: Contender, steps: int, seed: int, every: int | None = None
    ) -> Iterator[Point]:
        """A run that is not logged."""
        params = transformer.init(seed, self._width)
        return training.train(contender, params, self._corpus, seed, steps, every)

    def loss(self, name: str, contender: Contender, steps: int, seed: int) -> float:
        """The final validation loss, which is infinite if the run diverges."""
        key = {"name": name, "width": self._width, "steps": steps, "seed": seed}
        key |= contender.settings
        for record in map(json.loads, self._log.read_text().splitlines()):
            if record["run"] == key:
                return record["loss"]
        (last,) = self.run(contender, steps, seed)
        loss = last.loss
        with self._log.open("a") as log:
            print(json.dumps({"run": key, "loss": loss}), file=log)
        return loss

    def tune(self, name: str, entrant: Entrant, steps: int, trials: int) -> tuple[Contender, int]:
        """The entrant at its best settings on the tuning seed, and the number of trials taken."""
        start, axes = entrant
        tried = search.best_settings(
            lambda point: self.loss(name, start.at(**point), steps, TUNING_SEED),
            axes,
            dict(start.settings),
            trials,
        )
        best, loss = min(tried, key=lambda trial: trial[1])
        print(f"{name}: {loss:.3f} after {steps} steps at {best}", flush=True)
        return start.at(**best), len(tried)
