"""Plans as plain data that needs no device: operands, launches and the planner."""
