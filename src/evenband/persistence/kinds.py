"""The classes that a saved model may name. A file names the kind, so a class may be moved."""

KINDS = {
    # Models.
    "split model": "evenband.models.split.SplitModel",
    "novelty model": "evenband.models.novelty.NoveltyModel",
    "cross-conformal model": "evenband.models.cross_conformal.CrossConformalModel",
    "forecast model": "evenband.forecasting.model.ForecastModel",
    "multi-target model": "evenband.models.multi_target.MultiTargetModel",
    "calibrator": "evenband.conformal.calibrator.Calibrator",
    "custom calibration": "evenband.models.prediction.CustomCalibration",
    # Forecasters and their experts.
    "regression forecaster": "evenband.forecasting.regression.forecaster.Forecaster",
    "ensemble forecaster": "evenband.forecasting.forecaster.EnsembleForecaster",
    "global expert": "evenband.forecasting.experts.GlobalExpert",
    "smoothing expert": "evenband.forecasting.experts.SmoothingExpert",
    "seasonal naive expert": "evenband.forecasting.experts.SeasonalNaiveExpert",
    "pretrained expert": "evenband.forecasting.pretrained.PretrainedExpert",
    # Column encoders.
    "numbers": "evenband.features.column_encoders.NumberEncoder",
    "dates": "evenband.features.column_encoders.DateEncoder",
    "labels": "evenband.features.column_encoders.CategoryEncoder",
    "text": "evenband.features.column_encoders.TextEncoder",
    # Fitted methods.
    "auto": "evenband.methods.auto.predictor.AutoPredictor",
    "networks": "evenband.methods.network_predictor.NetworkPredictor",
    "band": "evenband.models.predictor.Band",
    "ridge penalty": "evenband.methods.full.Ridge",
    "ridge fit": "evenband.conformal.ridge.ConformalRidge",
    # The learners of `auto`, and its other parts that a custom method may hold.
    "boosting": "evenband.methods.auto.learners.BoostedTrees",
    "forest": "evenband.methods.auto.learners.Forest",
    "linear": "evenband.methods.auto.learners.Linear",
    "kernel": "evenband.methods.auto.learners.KernelRidge",
    "neighbours": "evenband.methods.auto.learners.Neighbours",
    "network": "evenband.methods.auto.learners.Network",
    "estimator": "evenband.methods.auto.learners.ExternalEstimator",
    "first stage": "evenband.methods.auto.predictor.FirstStage",
    "target scale": "evenband.methods.auto.target.TargetScale",
    # The families, φ and small networks that a recipe may name.
    "absolute": "evenband.conformal.families.Absolute",
    "additive": "evenband.conformal.families.Additive",
    "centred": "evenband.conformal.families.Centred",
    "scaled": "evenband.conformal.families.Scaled",
    "log scaled": "evenband.conformal.families.LogScaled",
    "histogram": "evenband.conformal.histogram.Histogram",
    "monotone": "evenband.conformal.monotone.Monotone",
    "multiplicative": "evenband.conformal.monotone.Multiplicative",
    "quadratic": "evenband.conformal.monotone.quadratic",
    "two parameter": "evenband.training.networks.TwoParameter",
    "zero": "evenband.training.networks.Zero",
    "row uniform": "evenband.methods.chr.RowUniform",
    # What a custom method receives, or gets from `calibrate`.
    "scaling": "evenband.training.scaling.Scaling",
    "split conformal": "evenband.conformal.sets.SplitConformalBounds",
}
