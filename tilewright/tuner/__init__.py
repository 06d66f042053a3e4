"""Search spaces, default schedules, and the search. What users may replace is named here."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilewright.tuner.candidates import Candidate
    from tilewright.tuner.cost_model import CostModel, TreeRanker
    from tilewright.tuner.exchange import export_records, import_records, merge_records
    from tilewright.tuner.exploration import Exploration
    from tilewright.tuner.functions import best_schedule, default_schedule
    from tilewright.tuner.records import Record
    from tilewright.tuner.report import write_report
    from tilewright.tuner.search import Search, descend, evolve, guided_search, random_search
    from tilewright.tuner.space import RULES, Rule
    from tilewright.tuner.stages import Context

_MODULES = {
    "candidates": ["Candidate"],
    "cost_model": ["CostModel", "TreeRanker"],
    "exchange": ["export_records", "import_records", "merge_records"],
    "exploration": ["Exploration"],
    "functions": ["best_schedule", "default_schedule"],
    "records": ["Record"],
    "report": ["write_report"],
    "search": ["Search", "descend", "evolve", "guided_search", "random_search"],
    "space": ["RULES", "Rule"],
    "stages": ["Context"],
}
__all__ = [
    "RULES", "Candidate", "Context", "CostModel", "Exploration", "Record", "Rule", "Search",
    "TreeRanker", "best_schedule", "default_schedule", "descend", "evolve", "export_records",
    "guided_search", "import_records", "merge_records", "random_search", "write_report",
]  # fmt: skip


def __getattr__(name: str) -> object:
    """Each name is loaded on first use, since compiling needs none of the search."""
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
