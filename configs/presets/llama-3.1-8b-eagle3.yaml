# Llama-3.1-8B with EAGLE-3 on one 80 GB GPU. The model is gated: set HF_TOKEN.
#   outrider serve --config llama-3.1-8b-eagle3
model-path: meta-llama/Llama-3.1-8B-Instruct
speculative-draft-model-path: yuhuili/EAGLE3-LLaMA3.1-Instruct-8B
