"""Views: models that run another model with other weights, outputs or activations."""
