# gpt-oss-120b on one 80 GB GPU, with its experts in MXFP4. It has no drafter of its own: add an
# EAGLE-3 head with --speculative-draft-model-path.
#   outrider serve --config gpt-oss-120b
model-path: openai/gpt-oss-120b
mem-fraction-static: 0.94 # the weights take 61 GiB
