"""Tells the user what an export left open."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from ..errors import abridged
from .roles import CONSTANT, STATISTIC, Finding

_MAX_CAUSES = 6
_MAX_NAMES = 4


def report(findings: Mapping[str, Finding], trained: Collection[str], is_default: bool, named: Collection[str]) -> str:
    """One message with the guesses that bear on a run, or none.

    Args:
        is_default: Whether the run means to train every parameter.
        named: The tensors that the user has decided on.
    """
    groups: dict[str, list[str]] = defaultdict(list)
    for name, finding in findings.items():
        matters = name in trained or finding.role == STATISTIC or (finding.role == CONSTANT and is_default)
        if finding.is_guess and matters and name not in named:
            choice = "trained as stored" if name in trained else "left unchanged"
            groups[f"{choice} ({finding.evidence})"].append(repr(name))
    lines = [f"{abridged(names, _MAX_NAMES)}: {cause}" for cause, names in groups.items()]
    if len(lines) > _MAX_CAUSES:
        lines[_MAX_CAUSES:] = [f"and {sum(map(len, list(groups.values())[_MAX_CAUSES:]))} more"]
    advice = "`suture inspect` lists each tensor, and an exact name in trainable= or frozen= decides it"
    return "\n  ".join(["the export has lost how these were trained:", *lines]) + f"\n{advice}" if lines else ""
