"""MLflow tracking, the model registry and serving."""
