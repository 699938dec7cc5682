"""Train the one `Model` with DiffusionGemma's objective. `sfumato.train.mini` is the recipe for the built-in model."""
