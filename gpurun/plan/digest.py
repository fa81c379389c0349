"""A plan's identity: what runs, on what, within which limits."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from gpurun.core.records import canonical, to_json
from gpurun.plan.model import Plan

#: Records hold nothing but their fields, so this writes what `canonical(to_json(…))` does, much faster.
_ENCODER = json.JSONEncoder(
    sort_keys=True, separators=(",", ":"), allow_nan=False, default=lambda value: _plain(value)
)


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else vars(value)


def plan_digest(plan: Plan) -> str:
    """SHA-256 over the plan's JSON, but for the digest itself, account settings and the order of things.

    The first line hashed is the plan without its phases; each further line is a phase, by name.
    """
    head = to_json(replace(plan, phases={}, jobs=()))
    del head["digest"], head["phases"]
    for choice in head["backends"].values():
        for key in choice.pop("account"):
            choice["options"].pop(key, None)
    head["jobs"] = sorted(
        (to_json(replace(job, phases=())) | {"phases": sorted(job.phases)} for job in plan.jobs),
        key=lambda job: job["phases"],
    )
    digest = hashlib.sha256(canonical(head))
    names = iter(sorted(plan.phases))
    while batch := list(islice(names, 256)):
        digest.update("".join(["\n" + _ENCODER.encode(plan.phases[name]) for name in batch]).encode())
    return digest.hexdigest()
