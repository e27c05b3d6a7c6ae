"""One self-contained HTML page about a dump. It has no script, and every name goes through `escape`."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib import resources

from ....graph import Model
from ....graph.listing import type_text
from ....graph.stream_plan import STREAM, phases
from ....graph.weights.aliases import is_alias
from ....graph.weights.layout import Plan
from ...streams.assign import PLAN
from ...streams.costs import cost_of
from .stage import COLUMNS, Stage

# The listings beside the page hold the rest.
_MAX_LINES = 300
_MAX_BARS = 2000


def page(stages: Sequence[Stage], result: Model | None = None, failure: str | None = None) -> str:
    parts = [
        "<!doctype html><html lang=en><meta charset=utf-8><title>Suture passes</title>",
        "<meta name=viewport content='width=device-width'>",
        "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<style>{resources.files(__package__).joinpath('page.css').read_text()}</style>",
        "<h1>Passes</h1>",
        _table(COLUMNS, (stage.row() for stage in stages), "stages"),
    ]
    if failure:
        parts.append(f"<p class=removed>The next pass failed. To repeat it: <code>{escape(failure)}</code></p>")
    if result:
        parts += [*_weights(result), *_streams(result)]
    parts.append("<h2>Changes</h2>")
    for before, after in itertools.pairwise(stages):
        parts += _changes(before, after)
    return "\n".join(parts)


def _table(header: Iterable[str], rows: Iterable[Iterable[object]], kind: str) -> str:
    body = "".join("<tr>" + "".join(f"<td>{escape(str(cell))}" for cell in row) for row in rows)
    return f"<table class={kind}><tr>{''.join(f'<th>{name}' for name in header)}{body}</table>"


def _folded(title: str, count: int, body: str) -> str:
    cut = f", the first {_MAX_LINES} shown" if count > _MAX_LINES else ""
    return f"<details><summary>{title}: {count:,}{cut}</summary>{body}</details>" if count else ""


def _changes(before: Stage, after: Stage) -> Iterator[str]:
    name = escape(after.name)
    yield f"<section><h3>{name} <a href='./{name}.txt'>listing</a> <a href='./{name}.onnx'>ONNX</a></h3><p>"
    for kind, sign, ops in (("added", "+", after.ops - before.ops), ("removed", "&minus;", before.ops - after.ops)):
        yield from (f"<span class={kind}>{sign}{count:,} {escape(op)}</span>" for op, count in ops.most_common())
    yield "</p>" if after.ops != before.ops else "No op was added or removed.</p>"
    old, new = Counter(before.listing.splitlines()), Counter(after.listing.splitlines())
    for kind, lines in (("added", list(new - old)), ("removed", list(old - new))):
        shown = "\n".join(lines[:_MAX_LINES])
        yield _folded(f"lines {kind}", len(lines), f"<pre class={kind}>{escape(shown)}</pre>")
    yield "</section>"


def _bar(start: float, length: float, title: str) -> str:
    """A block on a track; both figures are fractions of the track."""
    return f"<i style='left:{start:.3%};width:{length:.3%}' title='{escape(title)}'></i>"


def _track(label: str, bars: Iterable[str]) -> str:
    return f"<div class=track><b>{label}</b><div>{''.join(bars)}</div></div>"


def _weights(model: Model) -> Iterator[str]:
    yield "<h2>Weights</h2>"
    tensors = sorted(model.initializers.values(), key=lambda tensor: -tensor.weight.nbytes)
    places = {}
    if model.layout:
        (plan := Plan(model.layout)).add(model)
        places, names = plan.places, {tensor.weight: tensor.name for tensor in tensors}
        for index, shard in enumerate(plan.shards):
            size = max(shard) + shard[max(shard)].nbytes
            largest = sorted(shard.items(), key=lambda item: -item[1].nbytes)[:_MAX_BARS]
            bars = (_bar(offset / size, w.nbytes / size, names.get(w, "")) for offset, w in sorted(largest))
            yield _track(f"file {index}, {size / 1e6:,.1f} MB", bars)
    rows = (
        (tensor.name, type_text(tensor), f"{tensor.weight.nbytes:,}", *places.get(tensor.weight, ("", "")))
        for tensor in tensors[:_MAX_LINES]
    )
    yield _folded("initializers", len(tensors), _table(("name", "type", "bytes", "file", "offset"), rows, "weights"))
    aliases = [node for node in model.graph.nodes if is_alias(node)]
    saved = sum(node.inputs[0].weight.nbytes for node in aliases)
    pairs = ((node.outputs[0].name, node.op, node.inputs[0].name) for node in aliases[:_MAX_LINES])
    yield _folded(f"shared to save {saved:,} bytes", len(aliases), _table(("name", "is the", "of"), pairs, "shared"))


def _streams(model: Model) -> Iterator[str]:
    nodes = model.graph.nodes
    if not any(STREAM in node.metadata for node in nodes):
        return
    spans: list[tuple[int, float, float, str]] = []
    now = 0.0
    for phase in phases(nodes):
        start = now
        for stream, lane in phase.lanes.items():
            clock = start
            for node in lane:
                spans.append((stream, clock, seconds := cost_of(node).alone, node.label))
                clock += seconds
            now = max(now, clock)
    # Short nodes go undrawn on a large graph, where they are narrower than a pixel.
    spans = sorted(sorted((span for span in spans if span[2]), key=lambda span: -span[2])[:_MAX_BARS])
    summary = next((node.metadata[PLAN] for node in nodes if PLAN in node.metadata), "")
    yield f"<h2>Streams</h2><p>{escape(summary)}. Times come from a cost model, not from a run.</p>"
    for stream, own in itertools.groupby(spans, key=lambda span: span[0]):
        yield _track(f"stream {stream}", (_bar(start / now, length / now, label) for _, start, length, label in own))
