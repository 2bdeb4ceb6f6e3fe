"""What the operator reads: the event log, the first and last line of a run, and the report."""
