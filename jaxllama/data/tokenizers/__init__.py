"""SentencePiece, Hugging Face and byte tokenizers behind one interface."""
