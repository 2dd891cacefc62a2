"""Hugging Face formats."""
