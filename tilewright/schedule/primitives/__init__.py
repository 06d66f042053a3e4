"""The primitives, by subject. Each finds its nodes, checks the step, then rebuilds."""
