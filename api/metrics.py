"""Measures of a trainer's model on a dataset, for `fit`'s `evaluate=`."""

from .runtime.training.metrics import accuracy, mean_loss, predicted_classes

__all__ = ["accuracy", "mean_loss", "predicted_classes"]
