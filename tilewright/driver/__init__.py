"""Compiling and tuning whole models: the only code that knows both graphs and tuning."""
