"""The commands. Each imports what it needs late, so that mistakes are answered at once."""
