"""Which tensors are learned, and how users name them."""
