"""Measures batches, and makes the plan for any capacities."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...graph import Model, Node, Tensor
from ...graph.traits import flops, is_projection, is_static, sizes
from ..attention.matching import example_count
from .facts import HostRules
from .formulas import Fact, Fixed, Routine
from .groups import Groups, Hardware, extent
from .live import Live, is_fixed
from .liveness import Attention, Liveness
from .need import Need
from .plan import AttentionForm, Feed, Plan, RowSet
from .rowwise import row_count, row_operands, rows_of

_STEPS_IN_A_DOUBLING = 16
_TILE = 8
# Unpacking the rows for each attention costs as much as this share more of them, and its launches as much as these.
_UNPACKING_SHARE, _UNPACKING_ROWS = 0.25, 128
# The share of an attention's time that is left when lengths stand for its mask, and when causality does too.
_WITH_LENGTHS, _WITH_CAUSALITY = 0.75, 0.5
_MAX_REMEMBERED = 256


class RowPlanner:
    """For one static model, whose attentions are raised. Nothing here depends on earlier batches.

    Attributes:
        limits: The full sizes. First come the sets of rows, then once more those that can lie in bins, and then the
            lengths that attentions can be cut to. A last 1 can be 0 for a batch whose masks only hide right padding.
        inputs: The names of the inputs that `measure` takes.
    """

    def __init__(self, model: Model, host_rules: HostRules, hardware: Hardware) -> None:
        liveness = Liveness(model, host_rules)
        self._nodes, self._devices, self._do = model.graph.nodes, hardware.devices, liveness.do
        self._groups = groups = Groups(model, liveness, hardware)
        self._flops = sum(flops(node) for node in self._nodes if is_static(node))
        self._attention_flops = {each: flops(each.node) for each in groups.attentions}
        self.examples, self.bins = example_count(model), groups.bins
        totals = [each.total for each in groups.sets]
        lengths = [length for _, length in groups.lengths]
        self.limits = (*totals, *(totals[number] for number in self.bins), *lengths, *([1] if groups.plain else []))
        self._guards = list(dict.fromkeys(groups.guards.values()))
        self._routine = Routine(
            [
                *(self._whole(each.live, (each.total,)) for each in groups.sets),
                *(
                    self._whole(self._do.reshaped(live, (n, 1, m, 1), (n, m)), (n, m))
                    for (n, m), live in groups.lengths.items()
                ),
                *(visibility.lengths(queries) for visibility, queries in groups.plain.items()),
                *self._guards,
            ]
        )
        self.inputs = self._routine.inputs
        self._ends = tuple(itertools.accumulate(map(len, (totals, lengths, groups.plain))))
        self._layouts = functools.lru_cache(_MAX_REMEMBERED)(self._layout)
        self._flops_left = functools.lru_cache(_MAX_REMEMBERED)(self._count_flops)

    def _whole(self, live: Live, shape: tuple[int, ...]) -> Fact:
        fact = self._do.fact(live, len(shape))
        return fact if fact.shape == shape else self._do.call(np.broadcast_to, fact, shape, shape=None)

    def measure(self, inputs: Sequence[np.ndarray]) -> Need:
        found, (rows, positions, lengths) = self._routine(*inputs), self._ends
        return Need(self, found[:rows], found[rows:positions], found[positions:lengths], found[lengths:])

    def rounded(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """The next sizes that suit the hardware."""
        units = [self._devices] * len(self._groups.sets) + [each.width * self._devices for each in self.bins.values()]
        found = []
        for position, (size, limit) in enumerate(zip(sizes, self.limits)):
            unit = units[position] if position < len(units) else 1
            count = -(-size // unit)
            step = max((1 << count.bit_length()) // (2 * _STEPS_IN_A_DOUBLING), _TILE if unit == 1 and count > 1 else 1)
            found.append(min(-(-count // step) * step * unit, limit))
        return tuple(found)

    def flops(self, capacities: Sequence[int]) -> int:
        """The forward arithmetic that is left."""
        return self._flops_left(tuple(capacities))

    def layout(self, capacities: Sequence[int]) -> tuple[Plan, Feed] | None:
        """None if the model stays as it is."""
        return self._layouts(tuple(capacities))

    def _count_flops(self, capacities: tuple[int, ...]) -> int:
        sets = self._sets(capacities)
        saved: float = sum(self._groups.sets[k].row_flops * (each.total - each.capacity) for k, each in sets.items())
        for attention, form in self._forms(capacities, sets):
            (examples, queries), keys = extent(attention.node.inputs[0]), extent(attention.node.inputs[1])[1]
            if form.bins is not None:
                share = sets[form.bins].capacity * form.keys / (examples * queries * keys)
            else:
                share = form.queries * form.keys / (queries * keys)
                share *= 1 if form.lengths is None else _WITH_CAUSALITY if form.band else _WITH_LENGTHS
            saved += self._attention_flops[attention] * (1 - share)
        return self._flops - max(int(saved), 0)

    def _is_plain(self, capacities: tuple[int, ...]) -> bool:
        return bool(self._groups.plain) and not capacities[-1]

    def _sets(self, capacities: tuple[int, ...]) -> dict[int, RowSet]:
        sets, of_bins = {}, dict(zip(self.bins, capacities[len(self._groups.sets) :]))
        for number, (rows, capacity) in enumerate(zip(self._groups.sets, capacities)):
            bins = self.bins.get(number)
            slots = -(-of_bins[number] // bins.width) * bins.width if bins else rows.total
            is_cheaper = self._devices > 1 or slots <= capacity * (1 + _UNPACKING_SHARE) + min(
                _UNPACKING_ROWS, capacity
            )
            if slots < rows.total and self._is_plain(capacities) and is_cheaper:
                sets[number] = RowSet(rows.total, slots, bins)
            elif capacity < rows.total and not (bins and self._devices > 1):
                sets[number] = RowSet(rows.total, capacity)
        return sets

    def _forms(self, capacities: tuple[int, ...], sets: dict[int, RowSet]) -> Iterator[tuple[Attention, AttentionForm]]:
        """For the attentions that change."""
        groups, masks = self._groups, list(self._groups.plain)
        lengths = dict(zip(groups.lengths, capacities[len(groups.sets) + len(self.bins) :]))
        for each in groups.attentions if capacities != self.limits else ():
            operands, visibility, number = each.node.inputs[:2], each.visibility, groups.binned.get(each)
            rows = None if number is None else sets.get(number)
            if rows and rows.bins and visibility:
                width = rows.bins.width
                yield each, AttentionForm(width, width, masks.index(visibility), visibility.band, bins=number)
                continue
            extents = [extent(tensor) for tensor in operands]
            queries, keys = (
                self._end(live, own[1]) if is_fixed(live) else own[1] if number is not None else lengths[own]
                for live, own in zip((each.queries, each.keys), extents)
            )
            if visibility and self._is_plain(capacities) and groups.takes_lengths(each):
                keys = queries if visibility.band else keys  # a fused kernel wants a causal table square
                yield each, AttentionForm(queries, keys, masks.index(visibility), visibility.band, visibility.window)
            elif (queries, keys) != (extents[0][1], extents[1][1]):
                yield each, AttentionForm(queries, keys)

    def _end(self, live: Live, length: int) -> int:
        fact = self._do.fact(live, 4)
        assert isinstance(fact, Fixed)
        return int(fact.values.any((0, 1, 3)).nonzero()[0].max(initial=0)) + 1 if fact.varies([2]) else length

    def _layout(self, capacities: tuple[int, ...]) -> tuple[Plan, Feed] | None:
        sets = self._sets(capacities)
        forms = {attention.node: form for attention, form in self._forms(capacities, sets)}
        if not sets and not forms:
            return None
        nodes, guarded = self._assign(sets, forms)
        arrays: dict[tuple[str, int], tuple[int, ...]] = {}
        for number, each in sets.items():
            arrays |= {("rows", number): (each.capacity,), ("slots", number): (each.total,)}
        for node, form in forms.items():
            if form.lengths is not None and form.window is None:
                arrays["lengths", form.lengths] = sizes(node.inputs[0])[:1]
        arrays |= {("live", number): self._guards[number].shape for number in guarded.values()}
        plan = Plan(
            sets, _by_name(nodes), _by_name(forms), _by_name(guarded), arrays, self._groups.columns, self._devices
        )
        return plan, Feed(plan)

    def _assign(
        self, sets: dict[int, RowSet], forms: dict[Node, AttentionForm]
    ) -> tuple[dict[Node, int], dict[Node, int]]:
        """The nodes that are packed, and those that need a guard, since they may meet a stand-in for a dead row.

        After the projections, whatever reads a packed tensor is packed, which spares unpacking it.
        """
        groups, nodes, guarded = self._groups, {}, {}
        packed: set[Tensor] = set()
        incomplete: set[Tensor] = set()
        for node in self._nodes:
            if (number := groups.set_of.get(node)) in sets:
                reads = [node.inputs[k] for k in row_operands(node)]
                if is_projection(node) or any(t in packed and row_count(t) == row_count(rows_of(node)) for t in reads):
                    nodes[node] = number
                    packed.update(node.outputs)
            is_exposed = node in nodes or not incomplete.isdisjoint(node.inputs)
            if is_exposed and node in groups.guards and not (node in nodes and groups.computes_only_live_rows(node)):
                guarded[node] = self._guards.index(groups.guards[node])
            form = forms.get(node)
            if is_exposed or (form and (form.queries < sizes(node.inputs[0])[2] or form.bins is not None)):
                incomplete.update(node.outputs)
        return nodes, guarded


def _by_name(values: dict[Node, Any]) -> dict[str, Any]:
    return {node.outputs[0].name: value for node, value in values.items()}
