"""Everything that holds tensors: models, drafters, the KV pool and the step."""
