"""The stages of a fit. `pipeline.fit_model` shows their order."""
