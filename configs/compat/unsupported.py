"""Flags and values that ask for a feature that Outrider lacks, listed under that feature."""

from outrider.configs.compat.table import read_table

_MISTRAL_FORMAT = "loader for Mistral's own checkpoint format"

# Each heading completes "Outrider has no".
UNSUPPORTED = read_table(
    {
        "image, audio or video input": """
            --enable-multimodal --limit-mm-per-prompt= --allowed-local-media-path=
            --allowed-media-domains=... --media-io-kwargs= --mm-processor-kwargs=
            --mm-process-config= --enable-mm-embeds --video-pruning-rate= --interleave-mm-strings
        """,
        "embedding, reranking or classification": """
            --runner=auto|generate/pooling|draft --convert=auto|none/embed|classify|reward
            --is-embedding
            --task=auto|generate/embed|embedding|classify|score|reward --pooler-config=
        """,
        "prompts given as embeddings": "--enable-prompt-embeds",
        "diffusion language models": "--dllm-algorithm= --dllm-algorithm-config=",
        "LoRA adapters (merge the adapter into a copy of the model)": """
            --enable-lora --lora-paths=... --lora-modules=... --lora-target-modules=...
            --max-loras= --max-cpu-loras= --max-lora-rank= --max-loras-per-batch= --lora-backend=
            --lora-dtype= --fully-sharded-loras
        """,
        "way to run transformers' model code": "--model-impl=auto|vllm|sglang/transformers",
        _MISTRAL_FORMAT: "--config-format=auto|hf/mistral",
        "tokenizer modes besides transformers' tokenizer and a Jinja template": """
            --tokenizer-mode=auto|hf|slow/mistral|deepseek_v32|deepseek_v4|grok2|inkling|cohere|custom
            --skip-tokenizer-init --tokens-only
        """,
        "way to give a template a message's content as a list": """
            --chat-template-content-format=auto|string/openai
        """,
        "template for fill-in-the-middle completions": "--completion-template=",
        "config from another folder (use --hf-overrides)": "--hf-config-path=",
        "assistant role under another name": "--response-role=assistant",
        "revision for a tokenizer's code alone (use --tokenizer-revision)": "--code-revision=main",
        "templates that come with a request": "--trust-request-chat-template",
        "parser plugins": "--tool-parser-plugin= --reasoning-parser-plugin=",
        "built-in tools": "--tool-server=",
        "custom logits processors": "--logits-processors=... --enable-custom-logit-processor",
        "server-wide defaults for these request fields": """
            --allow-auto-truncate --enable-force-include-usage --return-tokens-as-token-ids
            --stream-response-default-include-usage --default-priority-value=0
        """,
        "`/generate` stream of only the new text": "--stream-output --incremental-streaming-output",
        "grammars that hold inside reasoning": """
            --structured-outputs-config.enable-in-reasoning=false
        """,
        "setting for the white space in constrained JSON": """
            --constrained-json-whitespace-pattern= --constrained-json-disable-any-whitespace
            --structured-outputs-config.disable-any-whitespace=false
        """,
        "relaxed acceptance of draft tokens (widen the tree instead)": """
            --speculative-accept-threshold-single=1|1.0 --speculative-accept-threshold-acc=1|1.0
            --speculative-config.rejection-sample-method=standard|strict|probabilistic/synthetic
            --speculative-config.synthetic-acceptance-rates=
            --speculative-config.synthetic-acceptance-length=
        """,
        "parallel drafting (P-EAGLE)": "--speculative-config.parallel-drafting=false",
        "recurrent states in any type but float32": """
            --mamba-ssm-dtype=auto|float32/bfloat16|float16
            --mamba-ssm-cache-dtype=auto|float32/bfloat16|float16
        """,
        "setting for the type of convolution states": """
            --mamba-cache-dtype=auto/bfloat16|float16|float32
        """,
        "calibration of KV scales": "--calculate-kv-scales --quantization-param-path=",
        "quantization that is set by layer": """
            --quantization-config= --kv-cache-dtype-skip-layers=... --torchao-config=
        """,
        "sparse attention": """
            --attention-config.use-fp4-indexer-cache=false --enable-double-sparsity
        """,
        "float32 LM head in a 16-bit model": "--enable-fp32-lm-head",
        "switch for a model's sliding window": "--disable-sliding-window",
        "KV cache size in bytes or pages (use --max-total-tokens)": """
            --kv-cache-memory-bytes= --kv-cache-memory= --num-gpu-blocks-override=
        """,
        "offloading of weights": """
            --cpu-offload-gb=0 --offload-backend= --cpu-offload-params=... --offload-group-size=0
        """,
        "KV offloading but --enable-hierarchical-cache, which uses host memory": """
            --kv-offloading-size= --kv-offloading-backend= --hicache-storage-backend=
            --enable-lmcache
        """,
        "scheduling of the highest priority value first": "--enable-priority-scheduling",
        "pipeline parallelism": "--pipeline-parallel-size=1",
        "context parallelism": """
            --decode-context-parallel-size=1 --prefill-context-parallel-size=1 --attn-cp-size=1
            --enable-nsa-prefill-context-parallel
        """,
        "prefill-decode disaggregation": """
            --kv-transfer-config= --disaggregation-mode=null/prefill|decode
            --disaggregation-transfer-backend= --disaggregation-bootstrap-port=
            --disaggregation-ib-device=
        """,
        "stream of KV cache events": "--kv-events-config=",
        "data-parallel ranks that are started one by one (use --nnodes and --node-rank)": """
            --data-parallel-size-local= --data-parallel-address= --data-parallel-rpc-port=
            --data-parallel-start-rank= --data-parallel-rank= --data-parallel-hybrid-lb
            --data-parallel-external-lb
        """,
        "flag that picks GPUs (set CUDA_VISIBLE_DEVICES)": """
            --base-gpu-id=0 --gpu-id-step=1 --device-ids=
        """,
        "flag for the hub's token (set HF_TOKEN)": "--hf-token=",
        "hardware or worker plugins": """
            --additional-config={} --worker-cls=auto --worker-extension-cls= --scheduler-cls=
        """,
        "HTTP middleware, path prefix or Unix socket (put a proxy in front)": """
            --middleware= --root-path= --uds=
        """,
        "client certificates, or encrypted or reloaded TLS keys (put a proxy in front)": """
            --ssl-ca-certs= --ssl-cert-reqs=0 --ssl-keyfile-password= --enable-ssl-refresh
        """,
        "choice of TLS ciphers (put a proxy in front)": "--ssl-ciphers=",
        "logging config file (use --log-format and --log-level)": "--log-config-file=",
        "CORS settings but --allowed-origins": """
            --allow-credentials --allowed-methods=["*"] --allowed-headers=["*"]
        """,
    }
)

# Values that SGLang or vLLM takes for a flag that Outrider has too. This is read only when
# Outrider's own check has refused the value, so a plugin or a new parser takes its name back.
_UNSUPPORTED_VALUES = {
    "quantization": {
        "loader for {} weights": """
            ascend modelslim quark torchao inc mxfp8 w8a8_fp8 marlin bitsandbytes gguf w4afp8
            w8a8_int8 blockwise_int8 experts_int8 auto-round petit_nvfp4 auto-round-int8
            nvfp4_online quark_mxfp4 quark_int4fp8_moe mxfp_w4a8
        """,
    },
    "kv_cache_dtype": {
        "KV cache in {} (use fp8_e4m3)": """
            fp8_e5m2 fp8_inc fp8_ds_mla fp4_e2m1 fp4_mx_block16 nvfp4 mxfp8
        """
    },
    "load_format": {
        _MISTRAL_FORMAT: "mistral",
        "loader for {} checkpoints": """
            gguf bitsandbytes tensorizer sharded_state presharded npcache remote remote_instance
        """,
    },
    "device": {"{} backend": "tpu xpu hpu npu neuron"},
    "speculative_algorithm": {"{} drafter": "domino medusa mlp_speculator suffix"},
    "tool_call_parser": {
        "parser for {} tool calls": """
            cohere_command3 deepseek_v32 deepseekv32 deepseek_v4 deepseekv4 dots ernie45
            functiongemma gigachat3 granite granite-20b-fc granite4 hunyuan hunyuan_a13b hy_v3
            inkling internlm interns1 jamba lfm2 ling3 llama4_json llama4_pythonic longcat mimo
            minicpm5 minimax minimax_m3 muse_glimmer olmo3 phi4_mini_json poolside_v1 pythonic
            seed_oss step3 step3p5 xlam
        """
    },
    "reasoning_parser": {
        "parser for {} reasoning": """
            deepseek_v4 deepseek-v4 ernie45 granite holo2 hunyuan hunyuan_a13b hy_v3 inkling
            interns1 kimi ling3 mimo minimax-append-think minimax_m2_append_think minimax_m3
            muse_glimmer olmo3 poolside_v1 seed_oss step3 step3p5
        """
    },
}


def feature_of_value(field: str, value: object) -> str | None:
    """The missing feature that a value asks for. None if no engine is known to take the value."""
    for feature, values in _UNSUPPORTED_VALUES.get(field, {}).items():
        if str(value).lower() in values.split():
            return feature.format(value)
    return None
