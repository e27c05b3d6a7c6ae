"""One process of a run over four CPU devices: python -m tests.runtime.training.worker FOLDER [PORT PROCESS]."""

import functools
import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from jax.sharding import PartitionSpec
from jaxlib import _jax

import suture
from tests.runtime.training import models


def new_trainer(**options):
    return suture.Trainer(models.with_dropout_and_statistics(), optimizer=optax.adamw(0.05), **options)


def losses(trainer, sizes):
    return [float(trainer.step(*models.batch(trainer.step_count, size))) for size in sizes]


def main(folder, port=None, process="0"):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if port else 4)
    if port:
        # JAX has no setting for this, and would bind its collectives to whatever the host's name resolves to.
        _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, 2, int(process), cluster_detection_method="deactivate", coordinator_bind_address=address
        )
    folder, mesh = Path(folder), jax.make_mesh((4,), ("data",))
    trainer = new_trainer(mesh=mesh, shard="*")
    trainer.load_checkpoint(folder / "single")
    result = {"losses": losses(trainer, [8, 8, 5])}
    trainer.save_checkpoint(folder / "sharded")
    trainer.export(folder / "tuned.onnx")
    state = jax.tree.leaves((trainer.parameters, trainer.optimizer_state))
    result["share"] = sum(x.addressable_shards[0].data.nbytes for x in state) / sum(x.nbytes for x in state)
    result["evaluated"] = float(trainer.evaluate(*models.batch()))
    if not port:
        result["replicated"] = losses(new_trainer(mesh=mesh), [8, 8])
        grid = jax.make_mesh((2, 2), ("data", "model"))
        split = new_trainer(mesh=grid, shard={"w1": PartitionSpec(None, "model")}, frozen="w1", accumulate=2)
        result["split"] = losses(split, [8, 8, 8])
        logits = suture.compile(models.classifier(), mesh=mesh, shard="w*")(models.batch()[0])["logits"]
        result |= {"logits": np.asarray(logits).tolist(), "devices": len(logits.sharding.device_set)}
    (folder / f"{process}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
