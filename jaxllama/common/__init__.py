"""What several packages share, and nothing else."""
