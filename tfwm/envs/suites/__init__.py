"""One adapter for each family of tasks. Each imports its simulator only when asked."""
