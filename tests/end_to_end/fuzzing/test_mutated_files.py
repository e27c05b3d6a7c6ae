"""A spoiled file gives a result or a SutureError: never a traceback, an abort, a hang or gigabytes of memory."""

from collections import Counter

import pytest

from tests.end_to_end.fuzzing.mutations import mutant
from tests.end_to_end.fuzzing.worker import outcomes


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(start, start + 1000) for start in range(0, 10_000, 1000)], ids=str)
def test_mutated_files(seeds):
    found = dict(outcomes((seed, *mutant(seed)) for seed in seeds))
    faults = [f"seed {seed}: {outcome}" for seed, outcome in found.items() if outcome not in ("ran", "refused")]
    assert not faults, "\n".join(faults)
    counts = Counter(found.values())
    assert min(counts["ran"], counts["refused"]) > len(seeds) / 10
