"""Decide what fits before anything is downloaded or read, instead of being killed half-way. See docs/memory.md."""

from sfumato.engine.memory.footprint import Footprint
from sfumato.engine.memory.planning import AGENT_CONTEXT, GIB, Plan, check_fit, plan
from sfumato.engine.memory.room import Room

__all__ = ["AGENT_CONTEXT", "GIB", "Footprint", "Plan", "Room", "check_fit", "plan"]
