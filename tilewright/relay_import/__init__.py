"""ONNX to graph: the only code that knows ONNX."""

from tilewright.relay_import import converters
from tilewright.relay_import.importer import import_model
from tilewright.relay_import.registry import supported_operators

__all__ = ["converters", "import_model", "supported_operators"]
