"""Operations that have more than one implementation. Shape suffixes are those of `jaxllama.model`."""
