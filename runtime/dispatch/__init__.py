"""From a caller's inputs to the executable that serves them, and its launch."""
