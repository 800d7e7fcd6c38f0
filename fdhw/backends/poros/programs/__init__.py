"""A model in the form that its source gave it: TorchScript, an exported graph or Python."""
