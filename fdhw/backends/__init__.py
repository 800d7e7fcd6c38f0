"""The contract that runs a model, and one implementation of it per vendor."""
