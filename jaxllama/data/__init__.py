"""From files to batches: text is tokenized once, and a row is a pure function of its number."""
