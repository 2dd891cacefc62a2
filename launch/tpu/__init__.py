"""Trains on a Cloud TPU queued resource, through preemptions."""
