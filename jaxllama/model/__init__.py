"""The Llama model.

Tensor names end in their shape: B batch, T query position, S key position, D width, F MLP width,
H query heads, K key/value heads, E head size, V vocabulary, L layers.
"""
