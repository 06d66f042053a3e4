"""Scheduling, under the name that recent versions of TVM give it."""

from tilewright.errors import ScheduleError
from tilewright.schedule import Schedule, TensorIntrin, Trace

__all__ = ["Schedule", "ScheduleError", "TensorIntrin", "Trace"]
