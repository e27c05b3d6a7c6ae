"""What each launch of a GPU executable computes and moves, read from its HLO."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ...passes.gpu.speeds import Launch
from .hlo import Array, Computation, Instruction

_READS_A_PART = {"dynamic-slice", "gather", "slice"}
_WRITES_A_PART = {"dynamic-update-slice", "scatter"}
_NO_ARITHMETIC = {"bitcast", "broadcast", "constant", "get-tuple-element", "iota", "parameter", "reshape", "tuple"}


def launches(computation: Computation) -> Iterator[Launch]:
    """A loop of unknown length counts once, and so does each branch of a conditional."""
    for step in computation.instructions:
        if step.is_control_flow:
            trips = int(step.attribute(r'"known_trip_count":\s*\{"n":\s*"(\d+)"') or 1)
            for called in step.called:
                yield from (replace(launch, repeats=launch.repeats * trips) for launch in launches(called))
        elif step.is_launch and step.opcode.startswith("fusion"):
            yield from _fusion(step.called[0])
        elif step.is_launch:
            yield _heavy(step) or Launch("elementwise", _traffic(step))


def _fusion(body: Computation) -> Iterator[Launch]:
    inner, shares = list(_flattened(body)), _shares(body)
    if calls := [each for each in inner if each.target]:  # on slices, which a CUDA graph copies out and back
        yield from (_heavy(call) or Launch("elementwise", _traffic(call)) for call in calls)
        parts = [each for each in inner if each.opcode in ("dynamic-slice", "dynamic-update-slice")]
        yield from (Launch("elementwise", 2 * _written(part)) for part in parts)
        return
    moved = _written(body.root)
    moved += sum(share * _bytes(each.results) for each, share in shares.items() if each.opcode == "parameter")
    if heavy := list(filter(None, map(_heavy, inner))):
        yield replace(heavy[0], moved=moved, flops=sum(launch.flops for launch in heavy))
        return
    work = sum(share * _instructions(each) for each, share in shares.items())
    depths = [_depth(each) for each in inner if each.opcode == "reduce"]
    yield Launch("reduction" if depths else "elementwise", moved, work, depth=max(depths, default=0))


def _depth(reduce: Instruction) -> int:
    dims, summed = reduce.operands[0].results[0].dims, _numbers(reduce.attribute(r"dimensions=\{([^}]*)"))
    return 0 if len(dims) - 1 in summed else math.prod(dims[axis] for axis in summed)


def _flattened(body: Computation) -> Iterator[Instruction]:
    for each in body.instructions:
        yield from _flattened(each.called[0]) if each.opcode == "fusion" else [each]


def _shares(body: Computation) -> dict[Instruction, float]:
    """How much of each value in a fusion is computed or read. A gather takes only some rows of its table."""
    shares: dict[Instruction, float] = defaultdict(float, {body.root: 1.0})
    for each in reversed(body.instructions):
        share = shares[each] = min(shares[each], 1.0)
        for position, operand in enumerate(each.operands):
            if position == 0 and each.opcode in _READS_A_PART:
                shares[operand] += share * each.results[0].size / max(operand.results[0].size, 1)
            elif position or each.opcode not in _WRITES_A_PART:  # which works in place
                shares[operand] += share
    return shares


def _instructions(each: Instruction) -> int:
    if each.opcode in _NO_ARITHMETIC or each.opcode in _WRITES_A_PART:
        return 0
    if each.opcode == "reduce-window":
        return each.results[0].size * math.prod(_numbers(each.attribute(r"window=\{size=([\dx]+)")))
    return (each.operands[0] if each.opcode == "reduce" else each).results[0].size


def _written(result: Instruction) -> float:
    if result.opcode in ("bitcast", "tuple"):
        return sum(map(_written, result.operands))
    if result.opcode == "scatter":  # it reads what it adds to
        return 2 * _bytes(result.operands[-1].results)
    return _bytes(result.operands[1].results if result.opcode == "dynamic-update-slice" else result.results)


def _traffic(step: Instruction) -> float:
    results = step.results[:-1] if step.target and len(step.results) > 1 else step.results  # but for the workspace
    return _bytes(results) + sum(_bytes(operand.results) for operand in dict.fromkeys(step.operands))


def _heavy(step: Instruction) -> Launch | None:
    if step.opcode == "dot" or step.target.startswith(("cublas$gemm", "cublas$lt$matmul")):
        return _product(step)
    if "dim_labels=" in step.text:
        return _convolution(step)
    return _attention(step) if step.target.startswith("cudnn$fmha") else None


def _product(step: Instruction) -> Launch:
    summed = _numbers(step.attribute(r'lhs_contracting_dim\w+"?[=:]\s*[\[{]([^\]}]*)'))
    depth = math.prod(step.operands[0].results[0].dims[axis] for axis in summed)
    return Launch("product", _traffic(step), 2 * step.results[0].size * depth, _multiplied(step))


def _convolution(step: Instruction) -> Launch:
    first, second, result = step.operands[0].results[0], step.operands[1].results[0], step.results[0]
    gradients = {"cudnn$convBackwardInput": (first, second), "cudnn$convBackwardFilter": (second, result)}
    image, filters = gradients.get(step.target, (result, second))
    channels = filters.dims[step.attribute(r"dim_labels=\w+?_(\w+)->").index("o")]
    return Launch("convolution", _traffic(step), 2 * image.size * filters.size / channels, _multiplied(step))


def _attention(step: Instruction) -> Launch:
    query, is_gradient = step.operands[0].results[0], step.target.endswith("Backward")
    scores = math.prod(_numbers(step.attribute(r'"dimensions":\s*\[([^\]]*)')))
    scores //= 2 if "CAUSAL" in step.attribute(r'"mask_type":\s*"(\w+)') else 1
    # Each head reads a bias anew. For the bias's gradient, cuDNN writes out that of the scores and reads it twice.
    passes = ("Bias" in step.target) + (3 if is_gradient and len(step.results) > 4 else 0)
    moved = _traffic(step) + passes * Array(query.dtype, (scores,)).bytes
    flops = (10 if is_gradient else 4) * scores * query.dims[-1]
    return Launch("attention gradient" if is_gradient else "attention", moved, flops, query.dtype)


def _multiplied(step: Instruction) -> str:
    dtype = step.operands[0].results[0].dtype
    is_exact = re.search(r'operand_precision(=\{highest|":\s*\["HIGHEST)', step.text)
    return "tf32" if dtype == "f32" and not is_exact else dtype


def _bytes(arrays: list[Array]) -> float:
    return sum(array.bytes for array in arrays)


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))
