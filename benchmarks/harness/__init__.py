"""What every benchmark shares: the runner, the results, their tables and their plot."""
