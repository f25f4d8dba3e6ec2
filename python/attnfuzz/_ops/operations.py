"""The list of operations."""

from typing import Any

from attnfuzz._ops.attention.subject import AttentionSubject
from attnfuzz._ops.merge import MergeSubject
from attnfuzz._ops.planner import PlannerSubject
from attnfuzz._ops.subject import Subject
from attnfuzz._subject import Declaration, declaration_of


def subject_for(name: str, thing: Any) -> Subject:
    """As in a contract file, a feature names the operation, and attention is the one without a name."""
    features = (declaration_of(thing) or Declaration()).contract.get("features") or ()
    marked = (kind for kind in (MergeSubject, PlannerSubject) if kind.marker in features)
    return next(marked, AttentionSubject)(name, thing)
