"""ONNX to graph: the only code that knows ONNX."""

from tilewright.relay_import import converters
from tilewright.relay_import.custom import register_operator, unregister_operator
from tilewright.relay_import.importer import import_model
from tilewright.relay_import.registry import supported_operators

__all__ = [
    "converters",
    "import_model",
    "register_operator",
    "supported_operators",
    "unregister_operator",
]
