"""Between rows in a task's own units and what the networks see."""
