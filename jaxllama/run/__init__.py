"""Assembly of whole jobs: the only code that sees the whole config."""
