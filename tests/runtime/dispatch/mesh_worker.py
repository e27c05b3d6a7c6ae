"""Trains on padded batches over four CPU devices: python -m tests.runtime.dispatch.mesh_worker FOLDER."""

import dataclasses
import json
import re
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import suture
from suture.runtime.platforms import PLATFORMS
from tests.passes.rows.support import padded
from tests.passes.rows.transformer import WIDTH, transformer


def main(folder):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    PLATFORMS["cpu"] = dataclasses.replace(PLATFORMS["cpu"], packing_flops=0, compile_seconds=(0, 0))
    feed, labels = padded(np.random.default_rng(0).integers(1, 9, 32)), np.arange(32) % 8

    def losses(**options):
        trainer = suture.Trainer(transformer("mean"), loss="cross_entropy", optimizer=optax.sgd(0.01), **options)
        return [float(trainer.step(feed, labels)) for _ in range(3)]

    found = {"on one": losses(), "on the mesh": losses(mesh=jax.make_mesh((4,), ("data",)), dump_dir=folder)}
    found["plan"] = Path(folder, "tuned-00", "summary.txt").read_text()
    found["rows"] = int(re.search(r"rows=\[(\d+)", found["plan"])[1])
    hlo = "".join(path.read_text() for path in Path(folder).glob("*.optimized.hlo"))
    products = {int(rows) for rows in re.findall(rf"= f32\[(\d+),{WIDTH}\]\S* dot\(", hlo)}
    print(json.dumps(found | {"rows of a device": sorted(products - {WIDTH})}))


if __name__ == "__main__":
    main(*sys.argv[1:])
