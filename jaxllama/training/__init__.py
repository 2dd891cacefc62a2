"""The schedule, the step, the loop and what it reports."""
