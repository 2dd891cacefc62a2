"""Launchers for TPU pods, Slurm and Kubernetes. They run from the root of a checkout; see docs/launching.md."""
