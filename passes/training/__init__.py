"""The passes that prepare a model for training, and for its export afterwards."""
