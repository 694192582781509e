"""How far the best learning rate moves as the demo's transformer widens from 48 to 192."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import optim_transforms as ot
from benchmarks import report, tasks

WIDTHS = (48, 96, 192)


def optimizers(width: int) -> dict[str, Any]:
    muon = partial(ot.muon, momentum=0.8, coefficients=ot.zolotarev(1))

    def by_width(schedule: Any) -> Any:
        return ot.grouped(muon(schedule, scaling="width"), rates={"head": WIDTHS[0] / width})

    return {"default scaling": muon, 'scaling="width", with a factor on the head': by_width}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("width.json"))
    args, records, first = parser.parse_args(), [], {}
    for width in WIDTHS:
        task = tasks.language_model(width)
        for name, row in task.compare(optimizers(width), seeds=2).rows.items():
            rate, kept = first.setdefault(name, row.learning_rate), row
            if rate != row.learning_rate:
                alone = {name: optimizers(width)[name]}
                kept = task.compare(alone, seeds=2, learning_rates=[rate]).rows[name]
            records.append(
                {"optimizer": name, "width": width, "best rate": row.learning_rate}
                | {"loss": row.loss, "loss at the first width's rate": kept.loss}
            )
            print(records[-1], row.trials, flush=True)
    report.show("means over seeds 1 and 2", records)
    report.save(args.json, {"widths": records})


if __name__ == "__main__":
    main()
