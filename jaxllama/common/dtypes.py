"""The precisions that a model can be computed and exported in."""

DTYPES = ("bfloat16", "float16", "float32")
