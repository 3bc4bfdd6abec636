# A Llama-3.3-70B on each of two nodes of eight GPUs. The model is gated: set HF_TOKEN on node 0.
#   outrider serve --config llama-3.3-70b-replicas --dist-init-addr NODE0:5000 --node-rank R
model-path: meta-llama/Llama-3.3-70B-Instruct
speculative-draft-model-path: yuhuili/EAGLE3-LLaMA3.3-Instruct-70B
nnodes: 2
tp-size: 8
dp-size: 2
