"""The list of operations."""

from typing import Any

from attnfuzz._calling import Calling
from attnfuzz._ops.attention.subject import AttentionSubject
from attnfuzz._ops.delta.no_glue import is_delta_function
from attnfuzz._ops.delta.subject import DeltaSubject
from attnfuzz._ops.merge import MergeSubject
from attnfuzz._ops.planner import PlannerSubject
from attnfuzz._ops.subject import LoadError, Subject
from attnfuzz._subject import Declaration, declaration_of


def subject_for(name: str, thing: Any, calling: Calling) -> Subject:
    """As in a contract file, a feature names the operation, and attention is the one without a name. An
    undeclared function's parameters tell whether it is for the delta rule."""
    features = (declaration_of(thing) or Declaration()).contract.get("features") or ()
    if DeltaSubject.marker in features or (not declaration_of(thing) and is_delta_function(thing, calling)):
        return DeltaSubject(name, thing, calling)
    for kind in (MergeSubject, PlannerSubject):
        if kind.marker in features and calling != Calling():
            raise LoadError("--layout, --bind and --set apply only to attention kernels")
        if kind.marker in features:
            return kind(name, thing)
    return AttentionSubject(name, thing, calling)
