"""The ops of classical machine learning, and the optimizer steps."""

from ..registry import generic_gradient, zero_gradient

_SMOOTH = ("ArrayFeatureExtractor", "FeatureVectorizer", "Imputer", "LinearClassifier", "LinearRegressor")
_STEPPED = ("Binarizer", "LabelEncoder", "OneHotEncoder", "TreeEnsemble", "TreeEnsembleClassifier")

generic_gradient(*(f"ai.onnx.ml.{op}" for op in (*_SMOOTH, "Normalizer", "Scaler")))
generic_gradient(*(f"ai.onnx.preview.training.{op}" for op in ("Adagrad", "Adam", "Momentum")))
zero_gradient(*(f"ai.onnx.ml.{op}" for op in (*_STEPPED, "TreeEnsembleRegressor")))
