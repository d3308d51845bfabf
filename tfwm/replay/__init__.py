"""The newest steps in memory, how training windows are drawn from them, and their files."""
