"""Tilewright: a tensor compiler and autotuner."""

from tilewright.errors import Error, ScheduleError

__all__ = ["Error", "ScheduleError"]
