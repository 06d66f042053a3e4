"""The converters, in a module for each family of operators. Importing this registers them all.

The first line of a module's docstring names its family in the table of supported operators.
"""

import pkgutil
from importlib import import_module

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
