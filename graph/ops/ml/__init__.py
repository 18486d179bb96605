"""The operators of `ai.onnx.ml`, to which scikit-learn, XGBoost and LightGBM models export."""
