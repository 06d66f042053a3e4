"""The rules that make up the search spaces of CPUs, and the estimates that weigh their options."""
