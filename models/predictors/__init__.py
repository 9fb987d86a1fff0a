"""One module for each kind of predictor. Each implements the `Predictor` protocol of `bidreplay.models.base`."""
