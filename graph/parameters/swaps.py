"""Which stored tensors change when a user replaces the module's tensors by name."""

import functools
from collections.abc import Collection
from weakref import WeakKeyDictionary

from ..errors import InputError
from ..ir import Constant, Model
from .analysis import restore
from .format_1 import Format1
from .merged import shared_candidates
from .module_paths import path_of_use, reads
from .ties import find_copies, lookalikes, repeated_calls
from .torch_record import TorchRecord, argument, call_of
from .traced_aliases import is_exporters_alias

# For a stored tensor's name: the supplied name that holds its values, and whether they are to be transposed.
Sources = dict[str, tuple[str, bool]]

_plain: WeakKeyDictionary[Model, frozenset[str]] = WeakKeyDictionary()


def plain_names(model: Model) -> frozenset[str]:
    """The initializers that stand for one tensor and have no copy, whatever their values. `model` must not change."""
    if model not in _plain:
        record = TorchRecord(model)
        entangled = [tensor for group in (*lookalikes(model, record), *repeated_calls(model)) for tensor in group]
        entangled += shared_candidates(model)
        entangled += [node.inputs[0] for node in model.graph.all_nodes() if is_exporters_alias(node)]
        folded = {name for tensor in model.initializers.values() for name in record.folded_from(tensor) or ()}
        may_have_twins = record.is_parameter.keys() if record.untraced() else set()
        _plain[model] = frozenset(model.initializers.keys() - {t.name for t in entangled} - folded - may_have_twins)
    return _plain[model]


def prepare_swap(model: Model, names: Collection[str], may_be_format_1: bool) -> Sources:
    """Gives each of `names` a tensor of its own in `model`, and returns the copies that must change with them."""
    restored = model.copy()
    work = restore(restored, names, ties=False)
    if may_be_format_1 and (earlier := _as_format_1(model, names, restored)):
        vars(model).update(vars(earlier))
        return {}
    if not work.touched.isdisjoint(names):
        vars(model).update(vars(restored))
    record = TorchRecord(model)
    sources = _tied(model, record, names) | _transposed(model, record, names)
    for name, tensor in model.initializers.items():
        stale = (source for source in record.folded_from(tensor) or () if source in names)
        if name not in names and name not in sources and (source := next(stale, None)):
            raise InputError(
                f"{source!r} cannot be replaced, since the exporter folded it into {name!r}; replace that, or export "
                "the model with optimize=False"
            )
    return sources


def _as_format_1(model: Model, names: Collection[str], restored: Model) -> Model | None:
    """The graph of release 0.1.0, if `names` are a file that its `save_parameters` wrote."""
    (run := Format1(names)).rebuild(earlier := model.copy())
    if not earlier.initializers.keys() >= set(names):
        return None
    is_whole = all(tensor.name in names for tensor in run.candidates(earlier))
    return earlier if is_whole or not restored.initializers.keys() >= set(names) else None


def _tied(model: Model, record: TorchRecord, names: Collection[str]) -> Sources:
    """A tied weight may come under the name of either layer. If both come, each layer takes its own."""
    sources: Sources = {}
    stored = model.initializers
    first = functools.partial(_first_among, names)
    for copy, (original, is_transposed) in find_copies(model, record).items():
        heads = [
            path for path in _paths(copy, "MatMul") if is_transposed and (path not in stored or path == original.name)
        ]
        tables = [path for path in _paths(original, "Gather") if path not in stored]
        if own := first([*tables, original.name, *heads]):
            sources[original.name] = own, False
            if copy.name not in names:
                sources[copy.name] = first([*heads, own]) or own, is_transposed
    return sources


def _first_among(names: Collection[str], candidates: list[str]) -> str | None:
    return next((name for name in candidates if name in names), None)


def _paths(tensor: Constant, kind: str) -> list[str]:
    return [path for use in reads(tensor) if use[0].kind == kind and (path := path_of_use(*use))]


def _transposed(model: Model, record: TorchRecord, names: Collection[str]) -> Sources:
    """The dynamo exporter stores a small Linear layer's weight transposed, and says whose it is."""
    sources: Sources = {}
    for name, tensor in model.initializers.items():
        passed = {(use[0].kind, record.targets.get(argument(*use) or "")) for use in reads(tensor)}
        if len(passed) == 1 and (only := passed.pop())[0] == "MatMul" and only[1] in names:
            is_linear = all(call_of(node)[0] == "linear" for node in tensor.outputs)
            sources |= {name: (str(only[1]), True)} if is_linear and name not in names else {}
    return sources
