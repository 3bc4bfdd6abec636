"""Flags that tune another engine, or turn on what is always on here. They change no result."""

from outrider.configs.compat.table import read_table

IGNORED = read_table(
    {
        "kernels": """
            --prefill-attention-backend= --decode-attention-backend=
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
            --attention-config.disable-flashinfer-prefill= --kda-prefill-backend=
            --kda-decode-backend= --flashinfer-mla-disable-ragged --enable-tf32-matmul
            --triton-attention-reduce-in-fp32 --disable-outlines-disk-cache
        """,
        "communication and processes": """
            --enable-p2p-check --enable-symm-mem --enable-nccl-nvls
            --enable-flashinfer-allreduce-fusion --moe-a2a-backend= --all2all-backend=
            --deepep-mode= --deepep-config= --moe-dense-tp-size= --enable-dp-lm-head
            --enable-eplb --eplb-config= --ep-num-redundant-experts= --ep-dispatch-algorithm=
            --expert-placement-strategy= --enable-dbo --enable-two-batch-overlap
            --enable-single-batch-overlap --distributed-executor-backend= --data-parallel-backend=
            --nccl-port= --numa-node=... --sleep-on-idle
            --disable-frontend-multiprocessing --enable-ep-moe --enable-deepep-moe --enable-mscclpp
            --eplb-algorithm= --eplb-rebalance-num-iterations= --init-expert-location=
            --enable-ep-weight-filter --dbo-decode-token-threshold= --dbo-prefill-token-threshold=
            --disable-nccl-for-dp-synchronization --numa-bind --detokenizer-worker-num=
            --renderer-num-workers= --enable-tokenizer-batch-encode
        """,
        "CUDA graphs and compilation": """
            --cuda-graph-max-bs= --cuda-graph-bs=... --cudagraph-capture-sizes=...
            --cuda-graph-sizes=... --max-cudagraph-capture-size= --max-seq-len-to-capture=
            --disable-cuda-graph-padding --enable-piecewise-cuda-graph
            --disable-piecewise-cuda-graph --enable-torch-compile --torch-compile-max-bs=
            --compilation-config= --optimization-level= --performance-mode= --skip-server-warmup
            --warmups= --cuda-graph-max-bs-decode= --cuda-graph-bs-decode=...
        """,
        "scheduling and limits": """
            --schedule-policy= --schedule-conservativeness= --enable-mixed-chunk
            --disable-overlap-schedule --async-scheduling --num-scheduler-steps=
            --num-continuous-decode-steps= --scheduler-recv-interval= --max-prefill-tokens=
            --max-num-partial-prefills= --max-long-partial-prefills=
            --long-prefill-token-threshold= --load-balance-method= --stream-interval=
            --max-logprobs= --max-num-scheduled-tokens= --prefill-max-requests=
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
            --max-parallel-loading-workers= --use-tqdm-on-load --ignore-patterns=...
            --safetensors-prefetch-num-threads=
        """,
        "logs": """
            --disable-log-requests --disable-log-stats --uvicorn-log-level= --log-level-http=
            --disable-access-log-for-endpoints= --decode-log-interval= --show-time-cost
            --enable-trace --collect-detailed-traces= --profiler-config.profiler=
            --log-requests-level= --max-log-len= --enable-server-load-tracking
            --enable-log-outputs --enable-log-deltas --log-error-stack --aggregate-engine-logging
            --enable-request-time-stats-logging --crash-dump-folder= --collect-tokens-histogram
            --bucket-time-to-first-token=... --bucket-inter-token-latency=...
            --bucket-e2e-request-latency=... --kv-cache-metrics --cudagraph-metrics
            --enable-mfu-metrics --profiler-config.torch-profiler-with-stack=
            --profiler-config.torch-profiler-record-shapes=
            --profiler-config.torch-profiler-with-memory=
            --profiler-config.torch-profiler-with-flops= --profiler-config.torch-profiler-use-gzip=
            --profiler-config.ignore-frontend=
        """,
        "features that are always on": """
            --enable-metrics --enable-cache-report --enable-prompt-tokens-details
            --enable-request-id-headers --enable-auto-tool-choice --enable-reasoning
            --enable-prefix-caching --enable-chunked-prefill --language-model-only
            --enable-return-hidden-states --enable-tokenizer-info-endpoint --scheduling-policy=
            --schedule-low-priority-values-first --enable-log-requests --disable-fastapi-docs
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
            --speculative-draft-kv-cache-dtype= --speculative-config.kv-cache-dtype=
            --speculative-use-block-verification --speculative-dspark-sps-table-path=
            --speculative-dspark-confidence-sts-path=
            --speculative-dspark-align-verify-tokens-to-graph-tier
            --speculative-config.enable-adaptive-verification=
            --speculative-config.dspark-draft-topk=
            --speculative-config.num-speculative-tokens-per-batch-size=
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
    "load_format": ("pt", "fastsafetensors", "instanttensor", "runai_streamer", "layered"),
    "quantization": (
        *("modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed", "compressed-tensors"),
        *("fbgemm_fp8", "awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "mxfp4"),
    ),
}
