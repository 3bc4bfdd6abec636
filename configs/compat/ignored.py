"""Flags that tune another engine, or turn on what is always on here. They change no result."""

from outrider.configs.compat.table import read_table

IGNORED = read_table(
    {
        "kernels": """
            --attention-backend= --prefill-attention-backend= --decode-attention-backend=
            --nsa-prefill-backend= --nsa-decode-backend= --sampling-backend= --grammar-backend=
            --guided-decoding-backend= --structured-outputs-config.backend= --moe-backend=
            --moe-runner-backend= --linear-backend= --fp8-gemm-backend= --mamba-backend=
            --linear-attn-backend= --gdn-prefill-backend= --kernel-config=
            --enable-flashinfer-autotune --disable-flashinfer-autotune --disable-cascade-attn
            --disable-shared-experts-fusion --enable-fused-qk-norm-rope
            --triton-attention-num-kv-splits= --attention-config.backend=
            --attention-config.flash-attn-version= --attention-config.mla-prefill-backend=
            --attention-config.use-trtllm-attention= --attention-config.use-cudnn-prefill=
            --attention-config.use-trtllm-ragged-deepseek-prefill=
            --attention-config.disable-flashinfer-prefill=
        """,
        "communication and processes": """
            --disable-custom-all-reduce --enable-p2p-check --enable-symm-mem --enable-nccl-nvls
            --enable-flashinfer-allreduce-fusion --moe-a2a-backend= --all2all-backend=
            --deepep-mode= --deepep-config= --moe-dense-tp-size= --enable-dp-lm-head
            --enable-eplb --eplb-config= --ep-num-redundant-experts= --ep-dispatch-algorithm=
            --expert-placement-strategy= --enable-dbo --enable-two-batch-overlap
            --enable-single-batch-overlap --distributed-executor-backend= --data-parallel-backend=
            --nccl-port= --numa-node=... --sleep-on-idle
            --disable-frontend-multiprocessing
        """,
        "CUDA graphs and compilation": """
            --cuda-graph-max-bs= --cuda-graph-bs=... --cudagraph-capture-sizes=...
            --cuda-graph-sizes=... --max-cudagraph-capture-size= --max-seq-len-to-capture=
            --disable-cuda-graph-padding --enable-piecewise-cuda-graph
            --disable-piecewise-cuda-graph --enable-torch-compile --torch-compile-max-bs=
            --compilation-config= --optimization-level= --performance-mode= --skip-server-warmup
        """,
        "scheduling and limits": """
            --schedule-policy= --schedule-conservativeness= --enable-mixed-chunk
            --disable-overlap-schedule --async-scheduling --num-scheduler-steps=
            --num-continuous-decode-steps= --scheduler-recv-interval= --max-prefill-tokens=
            --max-num-partial-prefills= --max-long-partial-prefills=
            --long-prefill-token-threshold= --load-balance-method= --stream-interval=
            --max-logprobs=
        """,
        "caches": """
            --mamba-cache-mode= --mamba-scheduler-strategy= --mamba-block-size=
            --mamba-radix-cache-strategy= --mamba-track-interval=
            --hicache-write-policy= --hicache-io-backend= --hicache-mem-layout=
            --swap-space= --prefix-caching-hash-algo=
            --radix-eviction-policy= --disable-chunked-prefix-cache
            --disable-hybrid-kv-cache-manager --disable-hybrid-swa-memory
        """,
        "loading": """
            --model-loader-extra-config= --safetensors-load-strategy= --weight-loader-disable-mmap
            --max-parallel-loading-workers= --use-tqdm-on-load
        """,
        "logs": """
            --disable-log-requests --disable-log-stats --uvicorn-log-level= --log-level-http=
            --disable-access-log-for-endpoints= --decode-log-interval= --show-time-cost
            --enable-trace --collect-detailed-traces= --profiler-config.profiler=
            --log-requests-level= --max-log-len= --enable-server-load-tracking
        """,
        "features that are always on": """
            --enable-metrics --enable-cache-report --enable-prompt-tokens-details
            --enable-request-id-headers --enable-auto-tool-choice --enable-reasoning
            --enable-prefix-caching --enable-chunked-prefill --language-model-only
            --enable-return-hidden-states --enable-tokenizer-info-endpoint --scheduling-policy=
            --schedule-low-priority-values-first --enable-log-requests
        """,
        "the image encoder, which is not loaded": """
            --mm-encoder-tp-mode= --mm-encoder-attn-backend= --mm-attention-backend=
            --mm-enable-dp-encoder --mm-processor-cache-gb= --mm-processor-cache-type=
            --disable-mm-preprocessor-cache --disable-chunked-mm-input --skip-mm-profiling
            --keep-mm-feature-on-device --disable-fast-image-processor
        """,
        "the draft model": """
            --speculative-attention-mode= --speculative-draft-attention-backend=
            --speculative-draft-load-format= --speculative-draft-model-quantization=
            --speculative-moe-runner-backend= --speculative-moe-a2a-backend=
            --enable-multi-layer-eagle --speculative-config.enforce-eager=
            --speculative-config.attention-backend= --speculative-config.moe-backend=
            --speculative-config.quantization= --speculative-config.max-model-len=
            --speculative-config.draft-tensor-parallel-size=
            --speculative-config.disable-by-batch-size=
            --speculative-config.disable-padded-drafter-batch=
            --speculative-config.use-local-argmax-reduction=
            --speculative-config.draft-sample-method= --speculative-config.speculative-token-tree=
        """,
        "n-gram drafting": """
            --speculative-ngram-min-match-window-size= --speculative-ngram-max-match-window-size=
            --speculative-ngram-min-bfs-breadth= --speculative-ngram-max-bfs-breadth=
            --speculative-ngram-match-type= --speculative-ngram-branch-length=
            --speculative-ngram-capacity= --speculative-config.prompt-lookup-min=
            --speculative-config.prompt-lookup-max= --ngram-prompt-lookup-min=
            --ngram-prompt-lookup-max=
        """,
    }
)
# Values of Outrider's own flags. They name what the checkpoint says, or a way to read its files.
IGNORED_VALUES = {
    "load_format": ("pt", "fastsafetensors", "instanttensor", "runai_streamer"),
    "quantization": ("modelopt", "modelopt_fp8", "compressed-tensors", "fbgemm_fp8"),
}
