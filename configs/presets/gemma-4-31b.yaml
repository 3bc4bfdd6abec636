# Gemma 4 31B on one 80 GB GPU. Its assistant drafts for it.
#   outrider serve --config gemma-4-31b
model-path: google/gemma-4-31B-it
speculative-draft-model-path: google/gemma-4-31B-it-assistant
reasoning-parser: gemma4
mem-fraction-static: 0.94 # the weights take 57 GiB
context-length: 65536
