import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.helpers import FULL

LOWER = """
import jax, optim_transforms as ot
x = jax.ShapeDtypeStruct((4, 6), "bfloat16")
buffers = dict.fromkeys("abc", ot.Buffer(dtype="bfloat16"))
tx = ot.leafwise(lambda g, a, b, c: (g, {"a": b, "b": c, "c": a}), buffers)
print(jax.jit(tx.update).lower(x, jax.eval_shape(tx.init, x), x).as_text())
"""


@FULL
def test_every_process_traces_the_same_program():
    programs = {
        subprocess.check_output(
            [sys.executable, "-c", LOWER], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "123"
    }
    assert len(programs) == 1


@FULL
def test_two_processes_match_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    runs = [("1", "0"), ("2", "0"), ("2", "1")]
    paths = [tmp_path / f"{i}.npz" for i in range(len(runs))]
    command = [sys.executable, "-m", "tests.engine.distributed_worker", address]
    workers = [
        subprocess.Popen([*command, *run, path], cwd=Path(__file__).parents[2])
        for run, path in zip(runs, paths, strict=True)
    ]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    with np.load(paths[0]) as alone:
        assert alone["losses"][-1] < 0.7 * alone["losses"][0]
        for path in paths[1:]:
            with np.load(path) as together:
                np.testing.assert_allclose(together["layers"], alone["layers"], atol=1e-4)
