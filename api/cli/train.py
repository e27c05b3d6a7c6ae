"""`suture train`."""

import math
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from .interrupts import as_a_job
from .options import Deterministic, DeviceName, DumpDir, Initializers, Json, ModelPath, Passes, Precision

if TYPE_CHECKING:
    from ..graph import Model
    from ..runtime.training.dataset import Dataset

Patterns = list[str] | None


def train(
    context: typer.Context,
    model: ModelPath,
    data: Annotated[Path, Option(help="The named inputs and labels, as .npz or .safetensors, one example a row.")],
    output: Annotated[Path | None, Option("--output", "-o", help="Where to export the tuned model.")] = None,
    save_parameters: Annotated[Path | None, Option(help="A safetensors file for the trained weights alone.")] = None,
    eval_data: Annotated[Path | None, Option(help="Held-out examples, in the form of --data.")] = None,
    labels: Annotated[str, Option(help="The name of the array of labels.")] = "labels",
    loss: Annotated[str, Option(help="cross_entropy, binary_cross_entropy, mse, l1, or an output.")] = "cross_entropy",
    of: Annotated[str | None, Option(help="The output that the loss compares with the labels.")] = None,
    shift: Annotated[
        bool, Option("--shift", help="Predict the next position's label, as a causal model does.")
    ] = False,
    ignore_index: Annotated[int, Option(help="The label that does not count.")] = -100,
    class_axis: Annotated[int, Option(help="The output's axis of classes.")] = -1,
    trainable: Annotated[Patterns, Option(help="A pattern for weights to train. May be repeated.")] = None,
    frozen: Annotated[Patterns, Option(help="A pattern for weights to leave alone. May be repeated.")] = None,
    lora: Annotated[Patterns, Option(help="A pattern for layers to give adapters. May be repeated.")] = None,
    lora_rank: Annotated[int, Option(min=1)] = 8,
    lora_alpha: Annotated[float | None, Option(help="By default the rank.")] = None,
    merge: Annotated[bool, Option(help="Merge the adapters into the exported weights.")] = True,
    optimizer: Annotated[str, Option(help="adamw, adam or sgd.")] = "adamw",
    learning_rate: Annotated[float, Option("--learning-rate", "--lr", min=0)] = 2e-5,
    schedule: Annotated[str, Option(help="constant, linear or cosine.")] = "constant",
    warmup_steps: Annotated[int, Option(min=0)] = 0,
    weight_decay: Annotated[float, Option(min=0)] = 0.0,
    epsilon: Annotated[float, Option(min=0, help="For adam and adamw.")] = 1e-8,
    momentum: Annotated[float, Option(min=0, help="For sgd.")] = 0.0,
    clip_norm: Annotated[float | None, Option(min=0, help="The largest norm of all gradients together.")] = None,
    batch_size: Annotated[int, Option(min=1)] = 8,
    accumulate: Annotated[int, Option(min=1, help="Batches for each update.")] = 1,
    epochs: Annotated[int, Option(min=1)] = 1,
    max_steps: Annotated[int | None, Option(min=1, help="Stop after this many batches.")] = None,
    shuffle: bool = True,
    drop_last: Annotated[bool, Option("--drop-last", help="Leave out each epoch's last batch if it is short.")] = False,
    seed: Annotated[int, Option(min=0, help="Seeds the order, Dropout and adapters.")] = 0,
    dropout: bool = True,
    update_statistics: Annotated[bool, Option(help="Train BatchNormalization on batch statistics.")] = True,
    eval_every: Annotated[int | None, Option(min=1, help="Steps between evaluations. By default an epoch.")] = None,
    checkpoint: Annotated[Path | None, Option(help="A folder to save the run in, and to resume it from.")] = None,
    checkpoint_every: Annotated[int, Option(min=1, help="Steps between checkpoints.")] = 500,
    metrics: Annotated[Path | None, Option(help="A file for one line of JSON at each step and evaluation.")] = None,
    recompute: Annotated[bool, Option("--recompute", help="Save memory by computing activations twice.")] = False,
    data_parallel: Annotated[bool, Option("--data-parallel", help="Split each batch over all devices.")] = False,
    shard: Annotated[Patterns, Option(help="A pattern for weights to split over all devices too.")] = None,
    initializers: Initializers = None,
    device: DeviceName = None,
    precision: Precision = "float32",
    deterministic: Deterministic = False,
    passes: Passes = None,
    dump_dir: DumpDir = None,
    progress: bool = True,
    as_json: Json = False,
) -> None:
    """Fine-tune a model. After Ctrl-C or a kill, the same command goes on from --checkpoint.

    \b
    Example:
      suture train model.onnx --data train.npz --eval-data dev.npz --epochs 3 --checkpoint run -o tuned.onnx
    """
    context.with_resource(as_a_job(saves=False))
    context.with_resource(warnings.catch_warnings())
    warnings.showwarning = lambda message, *_, **__: typer.echo(f"warning: {message}", err=True)
    import jax

    from ..graph.errors import OptionError
    from ..graph.io.loading import load
    from ..graph.io.saving import check_can_save
    from ..passes import LoRA, Loss
    from ..passes.training.loss import LOSSES
    from ..runtime.devices import start_jax
    from ..runtime.strict_json import strict_json
    from ..runtime.training import metrics as measures
    from ..runtime.training.checkpoint import checkpoint_file, claimed_checkpoint
    from ..runtime.training.epochs import count_steps
    from ..runtime.training.loop import fit
    from ..runtime.training.optimizers import named_optimizer
    from ..runtime.training.trainer import Trainer
    from .destinations import check_destinations, files_of

    if not (output or save_parameters or checkpoint or metrics):
        raise OptionError("the result would be lost; give --output, --save-parameters, --checkpoint or --metrics")
    source, saved_run = load(model), checkpoint and checkpoint_file(checkpoint)
    if saved_run:
        context.with_resource(claimed_checkpoint(saved_run))
    read = [*files_of(model, source), data, eval_data, initializers]
    check_destinations(read, [saved_run, save_parameters, metrics], model=output, dump_dir=dump_dir)
    if output:
        check_can_save(source, output)
    start_jax()
    term: Loss | str = loss
    if loss in LOSSES:
        term = Loss(loss, of, ignore_index=ignore_index, axis=class_axis, shift=shift)
        term.of = term.target(source).name
    examples = _read_dataset(data, source, labels if loss in LOSSES else None)
    held_out = eval_data and _read_dataset(eval_data, source, labels if loss in LOSSES else None)
    if held_out and held_out.inputs.keys() != examples.inputs.keys():
        raise OptionError(f"{data} has the inputs {list(examples.inputs)}, but {eval_data} {list(held_out.inputs)}")
    steps = min(count_steps(len(examples), batch_size, epochs, drop_last), max_steps or math.inf)
    updates = math.ceil(steps / accumulate)
    rule: dict[str, Any] = {
        "learning_rate": learning_rate,
        "schedule": schedule,
        "warmup_steps": warmup_steps,
        "weight_decay": weight_decay,
        "epsilon": epsilon,
        "momentum": momentum,
        "clip_norm": clip_norm,
    }
    modes: dict[str, Any] = {"accumulate": accumulate, "dropout": dropout, "precision": precision}
    trainer = Trainer(
        model,
        term,
        named_optimizer(optimizer, updates=updates, **rule),
        trainable or None,
        frozen=frozen or (),
        lora=LoRA(lora, lora_rank, lora_alpha, seed) if lora else None,
        recompute=recompute,
        update_statistics=update_statistics,
        initializers=initializers,
        device=device,
        deterministic=deterministic,
        pipeline=passes,
        dump_dir=dump_dir,
        seed=seed,
        mesh=jax.make_mesh((jax.device_count(),), ("data",)) if data_parallel or shard else None,
        shard=shard or (),
        **modes,
    )
    if held_out:
        trainer.check(held_out, batch_size)

    def finish() -> None:
        if output:
            trainer.export(output, merge=merge)
        if save_parameters:
            trainer.save_parameters(save_parameters)

    def evaluate() -> dict[str, float]:
        assert held_out
        found = {"loss": measures.mean_loss(trainer, held_out, batch_size)}
        if isinstance(term, Loss) and term.classifies:
            found["accuracy"] = measures.accuracy(trainer, held_out, batch_size, term)
        return found

    # A constant rate lets a finished run be continued for more epochs.
    length = {} if schedule == "constant" else {"number_of_updates": updates}
    context.with_resource(as_a_job(saves=checkpoint is not None))
    result = fit(
        trainer,
        examples,
        batch_size=batch_size,
        epochs=epochs,
        max_steps=max_steps,
        shuffle=shuffle,
        seed=seed,
        drop_last=drop_last,
        evaluate=evaluate if held_out else None,
        evaluate_every=eval_every,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
        settings={"optimizer": optimizer, "loss": str(term), **rule, **modes, **length},
        metrics=metrics,
        progress=progress,
        finish=finish,
        rescue=f"{beside}.checkpoint" if (beside := output or save_parameters) else None,
    )
    shown = (f"{name} {value:.6g}" for name, value in result.items() if value is not None)
    typer.echo(strict_json(result) if as_json else ", ".join(shown))


def _read_dataset(path: Path, model: "Model", labels: str | None) -> "Dataset":
    """The file's arrays, with floats and integers in the width that the model takes."""
    import numpy as np

    from ..graph.errors import InputError
    from ..runtime.training.dataset import Dataset
    from .arrays import read_arrays

    arrays = read_arrays(path)
    if labels is not None and labels not in arrays:
        raise InputError(f"{path} has no array {labels!r}, only {list(arrays)}; name the labels with --labels")
    declared = {tensor.name: tensor.dtype for tensor in model.graph.inputs}
    inputs = {name: array for name, array in arrays.items() if name != labels or name in declared}
    for name, array in inputs.items():
        if (dtype := declared.get(name)) is not None and array.dtype != dtype and array.dtype.kind in "biuf":
            converted = array.astype(dtype)
            if array.dtype.kind == dtype.kind == "f" or np.array_equal(converted, array):
                inputs[name] = converted
    return Dataset(inputs, None if labels is None else arrays[labels], str(path))
