"""Saving and restoring arrays with Orbax."""
