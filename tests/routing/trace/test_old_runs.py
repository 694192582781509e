"""A run of 0.3.0 resumes, with the table that it saved or with one from its checkpoint."""

import json

import chex
import pytest
from flax import serialization

import optim_transforms as ot
from tests.helpers import FULL
from tests.routing.trace import old_runs
from tests.routing.trace.old_table import old_table

EACH = pytest.mark.parametrize("name", old_runs.OPTIMIZERS)


def read(name):
    run = serialization.msgpack_restore((old_runs.FOLDER / f"{name}.msgpack").read_bytes())
    return run, {path: m and ot.Matrix(**m) for path, m in json.loads(run["table"]).items()}


def restored(tx, run):
    target = ot.abstract_state(tx, run["params"])
    chex.assert_trees_all_equal_shapes_and_dtypes(serialization.to_state_dict(target), run["state"])
    return serialization.from_state_dict(target, run["state"])


@FULL
@EACH
def test_a_run_with_a_saved_table_takes_the_steps_that_it_took(name):
    run, table = read(name)
    tx = old_runs.OPTIMIZERS[name](table)
    later, _ = old_runs.train(tx, run["params"], restored(tx, run))
    chex.assert_trees_all_close(later, run["later"], rtol=1e-5, atol=1e-5)


@EACH
def test_the_table_comes_back_from_the_checkpoint(name):
    run, table = read(name)
    traced = old_runs.trace()
    changed = {path for path in table if table[path] != traced[path]}
    assert changed == {"table", "block/fused", "block/summed", "experts/wi"}
    found = old_table(old_runs.OPTIMIZERS[name], run["params"], run["state"], traced)
    if name == "muon":
        # Its momentum has the leaf's shape whatever the axes are, so the experts keep the new ones.
        table["experts/wi"] = traced["experts/wi"]
    assert found == table
    restored(old_runs.OPTIMIZERS[name](found), run)
