"""The high-level IR and its passes: folding, layout, fusion and the memory plan."""

from tilewright.graph.ir import Graph, Value
from tilewright.graph.memory import plan_memory
from tilewright.graph.partitioning import partition
from tilewright.graph.pipeline import optimize
from tilewright.graph.program import Act, Demand, MemoryPlan, Program, Step, Variant

__all__ = [
    "Act",
    "Demand",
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
