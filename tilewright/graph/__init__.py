"""The high-level IR and its passes: folding, layout, fusion and the memory plan."""

from tilewright.graph.ir import Graph, Value
from tilewright.graph.memory import plan_memory
from tilewright.graph.pipeline import optimize, partition
from tilewright.graph.program import MemoryPlan, Program, Step, Variant

__all__ = [
    "Graph",
    "MemoryPlan",
    "Program",
    "Step",
    "Value",
    "Variant",
    "optimize",
    "partition",
    "plan_memory",
]
