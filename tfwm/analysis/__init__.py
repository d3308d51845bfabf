"""Many runs and what became of them: sweeps, comparisons and reports."""
