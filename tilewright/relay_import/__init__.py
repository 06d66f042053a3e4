"""ONNX to graph: the only code that knows ONNX."""

from tilewright.relay_import import arithmetic, movement, network
from tilewright.relay_import.importer import import_model
from tilewright.relay_import.registry import supported_operators

__all__ = ["arithmetic", "import_model", "movement", "network", "supported_operators"]
