"""The native back end."""

from sfumato.ops.reference import Ops


class CpuOps(Ops):
    name = "cpu"
