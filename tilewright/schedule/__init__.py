"""Schedules: checked rewrites of a program's loops and buffers, and traces that replay them."""

from tilewright.schedule.dot_products import dot_product_for
from tilewright.schedule.handles import BlockRV, ExprRV, LoopRV
from tilewright.schedule.primitives.intrinsics import TensorIntrin
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.trace import Trace

__all__ = ["BlockRV", "ExprRV", "LoopRV", "Schedule", "TensorIntrin", "Trace", "dot_product_for"]
