"""Built-in data, models, augmentations and regimes."""
