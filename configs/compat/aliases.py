"""Other names for a flag. A dot leads into a flag that holds a JSON object."""

ALIASES = {
    "model": "model_path",
    "tokenizer": "tokenizer_path",
    "json_model_override_args": "hf_overrides",
    "preferred_sampling_params": "override_generation_config",
    "tp": "tp_size",
    "tensor_parallel_size": "tp_size",
    "ep": "ep_size",
    "expert_parallel_size": "ep_size",
    "dp": "dp_size",
    "data_parallel_size": "dp_size",
    "pp": "pipeline_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "nccl_init_addr": "dist_init_addr",
    "distributed_timeout_seconds": "dist_timeout",
    "mem_fraction": "mem_fraction_static",  # SGLang's own examples shorten it so
    "gpu_memory_utilization": "mem_fraction_static",
    "max_model_len": "context_length",
    "max_num_seqs": "max_running_requests",
    "max_num_batched_tokens": "chunked_prefill_size",
    "block_size": "page_size",
    "tokenizer_worker_num": "api_server_count",
    "enable_memory_saver": "enable_sleep_mode",
    "enforce_eager": "disable_cuda_graph",
    "disable_uvicorn_access_log": "disable_access_log",
    "profiler_config.torch_profiler_dir": "torch_profiler_dir",
    "structured_outputs_config.reasoning_parser": "reasoning_parser",
    "speculative_algo": "speculative_algorithm",
    "speculative_draft_model": "speculative_draft_model_path",
    "speculative_dflash_block_size": "speculative_num_draft_tokens",
    "speculative_draft": "speculative_draft_model_path",
    "speculative_config.revision": "speculative_draft_model_revision",
    "spec_method": "speculative_config.method",
    "spec_model": "speculative_config.model",
    "speculative_model": "speculative_config.model",
    "spec_tokens": "speculative_config.num_speculative_tokens",
    "num_speculative_tokens": "speculative_config.num_speculative_tokens",
}
# Names that only a command line takes. `-ep` is not `--ep`.
COMMAND_LINE_ALIASES = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-pp": "--pipeline-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-dpb": "--data-parallel-backend",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-O": "--optimization-level",
    **{f"-O{level}": f"--optimization-level={level}" for level in range(4)},
    "--random-seed": "--seed",
}


def spelling(key: object) -> str:
    """A flag or a key with underscores, and without its leading dashes."""
    return str(key).lstrip("-").replace("-", "_")


def field_name(key: object) -> str:
    return ALIASES.get(spelling(key), spelling(key))
