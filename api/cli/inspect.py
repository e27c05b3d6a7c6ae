"""`suture inspect`."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import typer

from .options import Json, ModelPath

Report = dict[str, Any]

_MAX_NAMED_NODES = 3


def inspect(model: ModelPath, as_json: Json = False) -> None:
    """Describe a model: its interface, ops and weights, and what cannot run or runs on the host.

    \b
    Example:
      suture inspect model.onnx --json
    """
    report = _report(model)
    typer.echo(json.dumps(report, indent=2) if as_json else "\n".join(_lines(report)))


def _report(path: str) -> Report:
    from ..graph import Constant, Node, Tensor, normalize, prune
    from ..graph.errors import UnsupportedError
    from ..graph.io.loading import load
    from ..graph.listing import type_text
    from ..graph.parameters.analysis import analyze
    from ..graph.parameters.module_paths import weight_path
    from ..graph.parameters.roles import PARAMETER, Finding
    from ..graph.parameters.torch_record import TorchRecord
    from ..lowering.tracing.analysis import host_nodes, unsupported_nodes
    from ..passes.quantized.masters import Masters

    def described(tensor: Tensor) -> Report:
        dtype = None if tensor.dtype is None else str(tensor.dtype)
        return {"name": tensor.name, "type": type_text(tensor), "dtype": dtype, "shape": tensor.shape}

    def by_kind(nodes: Sequence[Node]) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for node in nodes:
            names.setdefault(node.kind, []).append(node.name or node.outputs[0].name)
        return dict(sorted(names.items()))

    model = load(path)
    # Support is judged on the graph that would be compiled; the weights are those that training would see.
    compiled, problem = model.copy(), None
    try:
        normalize(compiled)
    except UnsupportedError as error:
        compiled, problem = model.copy(), str(error)
    prune(compiled)
    findings = analyze(restored := model.copy())
    stored = model.initializers
    for grid in () if problem else Masters(restored).weights:  # a refused node may lack its scales
        findings[grid.codes.name] = Finding(PARAMETER, "quantized, and trained through a float master")

    record = TorchRecord(restored)

    def module_name(tensor: Constant) -> str | None:
        return next((name for name in record.sources(tensor) if name != tensor.name), None) or weight_path(tensor)

    def weight(tensor: Constant) -> Report:
        finding = findings.get(tensor.name)
        is_learned = finding is not None and finding.role == PARAMETER and bool(tensor.outputs)
        return (
            {**described(tensor), "size": tensor.weight.size, "bytes": tensor.weight.nbytes}
            | {"parameter": is_learned, "path": module_name(tensor)}
            | {"role": finding.role if finding else "constant", "evidence": finding.evidence if finding else "no float"}
        )

    weights = [weight(tensor) for tensor in restored.initializers.values()]
    return {
        "producer": f"{model.header.producer_name} {model.header.producer_version}".strip(),
        "ir_version": model.header.ir_version,
        "opsets": {domain or "ai.onnx": version for domain, version in model.opsets.items()},
        "inputs": [described(tensor) for tensor in model.required_inputs],
        "outputs": [described(tensor) for tensor in model.graph.outputs],
        "ops": dict(Counter(node.kind for node in model.graph.all_nodes()).most_common()),
        "weights": weights,
        "weight_bytes": sum(tensor.weight.nbytes for tensor in stored.values()),
        "stored_tensors": len(stored),
        "guesses": {name: f"{each.role}: {each.evidence}" for name, each in findings.items() if each.is_guess},
        "parameter_count": sum(weight["size"] for weight in weights if weight["parameter"]),
        "unsupported": by_kind([node for nodes in unsupported_nodes(compiled).values() for node in nodes]),
        "problem": problem,
        "host": by_kind(host_nodes(compiled)),
    }


def _lines(report: Report) -> Iterator[str]:
    from ..graph.errors import abridged
    from ..graph.listing import quoted

    def named(kinds: dict[str, list[str]]) -> list[Sequence[str]]:
        return [(quoted(kind), abridged(map(quoted, names), _MAX_NAMED_NODES)) for kind, names in kinds.items()]

    learned = [weight for weight in report["weights"] if weight["parameter"]]
    yield "producer: " + (" ".join(map(quoted, report["producer"].split(" "))) if report["producer"] else "unknown")
    yield "opsets: " + ", ".join(f"{quoted(domain)} {version}" for domain, version in report["opsets"].items())
    for side in ("inputs", "outputs"):
        yield from _table(side, [(quoted(value["name"]), value["type"]) for value in report[side]])
    counts = [(quoted(kind), f"{count:,}") for kind, count in report["ops"].items()]
    yield from _table(f"ops ({sum(report['ops'].values()):,} nodes)", counts)
    yield f"weights: {report['stored_tensors']:,} tensors, {report['weight_bytes']:,} bytes"
    yield from _table(
        f"parameters ({len(learned):,} tensors, {report['parameter_count']:,} values)",
        [
            (quoted(weight["name"]), weight["type"], quoted(weight["path"]) if weight["path"] else "")
            for weight in learned
        ],
    )
    if guesses := report["guesses"]:
        yield from _table("left open by the export", [(quoted(name), _plain(text)) for name, text in guesses.items()])
    refused = [(_plain(report["problem"]), "")] if report["problem"] else []
    yield from _table("unsupported", [*named(report["unsupported"]), *refused])
    yield from _table("on the host", named(report["host"]))


def _plain(text: str) -> str:
    """`text` with its control characters escaped, since it has names from the file."""
    return json.dumps(text)[1:-1]


def _table(title: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    yield f"{title}:" if rows else f"{title}: none"
    widths = [min(max(map(len, column)), 64) for column in zip(*rows)]
    for row in rows:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip()
