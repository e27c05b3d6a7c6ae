"""A model for one set of input shapes, or for a range of them."""
