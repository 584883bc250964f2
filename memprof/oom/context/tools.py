"""The tools that memprof knows: how to recognise each, and what it calls each setting.

A tool comes before those that it is built on. To add one, add a row here, its keys to
`spellings.py`, and a log to `tests/cases/advice`.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from memprof.oom.context.options import Measure, Option


class Tool(NamedTuple):
    name: str
    role: Literal["trainer", "engine", "images"]
    frame: str  # matches a frame's `path:function`, in lower case
    output: str  # matches a line of the log, or the command line, in lower case
    spellings: Mapping[Option, str]
    defaults: tuple[Measure, ...] = ()  # on unless the log says otherwise
    beside: Mapping[str, Mapping[Option, str]] = {}  # its spellings when that tool is there too


_TRAINER: dict[Option, str] = {
    "batch": "per_device_train_batch_size",
    "eval_batch": "per_device_eval_batch_size",
    "workers": "dataloader_num_workers",
    "checkpointing": "gradient_checkpointing=True",
    "fused_loss": "use_liger_kernel=True",
    "efficient_attention": 'attn_implementation="sdpa"',
    "flash_attention": 'attn_implementation="flash_attention_2"',
    "8bit_optimizer": 'optim="adamw_bnb_8bit"',
    "fused_optimizer": 'optim="adamw_torch_fused"',
    "16bit_compute": "bf16=True",
    "sharded_save": "fsdp_state_dict_type: SHARDED_STATE_DICT",
    "lean_loading": "fsdp_cpu_ram_efficient_loading: true",
}
_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
_SCORERS = "actor_rollout_ref.{rollout,ref}"

TOOLS = [
    Tool(
        "verl",
        "trainer",
        r"verl/(?:workers/|single_controller/|third_party/|trainer/(?:main|ppo|ray))",
        r"verl\.trainer\.main_ppo|actor_rollout_ref|workerdict\.(?:actor|ref|critic)_",
        {
            "batch": f"{_ACTOR}.ppo_micro_batch_size_per_gpu",
            "token_budget": f"{_ACTOR}.ppo_max_token_len_per_gpu",
            "log_prob_batch": f"{_SCORERS}.log_prob_micro_batch_size_per_gpu",
            "log_prob_token_budget": f"{_SCORERS}.log_prob_max_token_len_per_gpu",
            "critic_batch": "critic.ppo_micro_batch_size_per_gpu",
            "eval_batch": "data.val_batch_size",
            "length": "data.max_response_length",
            "completion_length": "data.max_response_length",
            "workers": "data.dataloader_num_workers",
            "checkpointing": "actor_rollout_ref.model.enable_gradient_checkpointing=True",
            "activation_offload": "actor_rollout_ref.model.enable_activation_offload=True",
            "fused_loss": "actor_rollout_ref.model.use_fused_kernels=True",
            "lora": "actor_rollout_ref.model.lora_rank=32",
            "offload": f"{_ACTOR}.fsdp_config.optimizer_offload=True",
            "weight_offload": f"{_ACTOR}.fsdp_config.param_offload=True",
            "16bit_weights": f"{_ACTOR}.fsdp_config.model_dtype=bf16",
            "sequence_parallel": f"{_ACTOR}.ulysses_sequence_parallel_size",
            "engine_share": f"{_ROLLOUT}.gpu_memory_utilization",
            "engine_length": f"{_ROLLOUT}.max_model_len",
            "engine_sequences": f"{_ROLLOUT}.max_num_seqs",
            "engine_tokens": f"{_ROLLOUT}.max_num_batched_tokens",
            "engine_parallel": f"{_ROLLOUT}.tensor_model_parallel_size",
            "engine_sleep": f"{_ROLLOUT}.free_cache_engine=True",
            "eager": f"{_ROLLOUT}.enforce_eager=True",
        },
        ("checkpointing", "sharded_weights", "engine_sleep", "flash_attention", "16bit_compute"),
        {
            "Megatron": {
                "offload": f"{_ACTOR}.megatron.optimizer_offload=True",
                "weight_offload": f"{_ACTOR}.megatron.param_offload=True",
                "sequence_parallel": f"{_ACTOR}.megatron.context_parallel_size",
            }
        },
    ),
    Tool(
        "LLaMA-Factory",
        "trainer",
        r"(?:llamafactory|llmtuner)/(?:train|model|launcher|cli|chat|data)\b",
        r"llamafactory-cli|\b(?:llamafactory|llmtuner)\.(?:hparams|model|data|train)"
        r"|llamafactory/launcher\.py",
        {
            **_TRAINER,
            "length": "cutoff_len",
            "pixels": "image_max_pixels",
            "map_workers": "preprocessing_num_workers",
            "checkpointing": "disable_gradient_checkpointing: false",
            "activation_offload": "use_unsloth_gc: true",
            "fused_loss": "enable_liger_kernel: true",
            "efficient_attention": "flash_attn: sdpa",
            "flash_attention": "flash_attn: fa2",
            "lora": "finetuning_type: lora",
            "quantized": "quantization_bit: 4",
            "8bit_optimizer": "optim: adamw_bnb_8bit",
            "fused_optimizer": "optim: adamw_torch_fused",
            "16bit_compute": "bf16: true",
            "16bit_weights": "pure_bf16: true",
            "sharded_weights": "deepspeed: examples/deepspeed/ds_z3_config.json",
            "offload": "deepspeed: examples/deepspeed/ds_z3_offload_config.json",
            "streaming": "streaming: true",
            "engine_share": "vllm_gpu_util",
            "engine_length": "vllm_maxlen",
            "eager": "vllm_enforce_eager: true",
        },
        ("checkpointing",),
    ),
    Tool(
        "ms-swift",
        "trainer",
        r"swift/(?:llm|cli|trainers|pipelines|rlhf_trainers|megatron)/",
        r"\[(?:info|warning):swift\]|\bswift (?:sft|rlhf|pt|infer|deploy)\b|swift/cli/\w+\.py",
        {
            "batch": "--per_device_train_batch_size",
            "eval_batch": "--per_device_eval_batch_size",
            "length": "--max_length",
            "completion_length": "--max_completion_length",
            "pixels": "--max_pixels",
            "workers": "--dataloader_num_workers",
            "map_workers": "--dataset_num_proc",
            "checkpointing": "--gradient_checkpointing true",
            "fused_loss": "--use_liger_kernel true",
            "efficient_attention": "--attn_impl sdpa",
            "flash_attention": "--attn_impl flash_attn",
            "lora": "--tuner_type lora",
            "quantized": "--quant_method bnb --quant_bits 4",
            "8bit_optimizer": "--optim adamw_bnb_8bit",
            "16bit_weights": "--torch_dtype bfloat16",
            "sharded_weights": "--deepspeed zero3",
            "offload": "--deepspeed zero3_offload",
            "weight_offload": "--offload_model true --offload_optimizer true",
            "sequence_parallel": "--sequence_parallel_size",
            "streaming": "--streaming true",
            "engine_share": "--vllm_gpu_memory_utilization",
            "engine_length": "--vllm_max_model_len",
            "engine_sequences": "--vllm_max_num_seqs",
            "engine_parallel": "--vllm_tensor_parallel_size",
            "engine_sleep": "--sleep_level 1",
            "engine_server": "--vllm_mode server",
            "eager": "--vllm_enforce_eager true",
        },
        ("checkpointing",),
    ),
    Tool(
        "Axolotl",
        "trainer",
        r"axolotl/(?:cli|core|train|utils|loaders|monkeypatch)\b",
        r"\baxolotl(?:\.(?:cli|train|utils|loaders)| train\b)",
        {
            "batch": "micro_batch_size",
            "eval_batch": "eval_batch_size",
            "length": "sequence_len",
            "workers": "dataloader_num_workers",
            "map_workers": "dataset_num_proc",
            "checkpointing": "gradient_checkpointing: true",
            "activation_offload": "activation_offloading: true",
            "fused_loss": "chunked_cross_entropy: true",
            "efficient_attention": "attn_implementation: flash_attention_2",
            "flash_attention": "attn_implementation: flash_attention_2",
            "lora": "adapter: lora",
            "quantized": "load_in_4bit: true",
            "8bit_optimizer": "optimizer: adamw_bnb_8bit",
            "fused_optimizer": "optimizer: adamw_torch_fused",
            "16bit_compute": "bf16: true",
            "sharded_weights": "deepspeed: deepspeed_configs/zero3_bf16.json",
            "sequence_parallel": "context_parallel_size",
            "sharded_save": "fsdp_config.state_dict_type: SHARDED_STATE_DICT",
            "lean_loading": "fsdp_config.cpu_ram_efficient_loading: true",
        },
    ),
    Tool(
        "TRL",
        "trainer",
        r"trl/(?:trainer|scripts|experimental|generation)/",
        r"\btrl (?:sft|dpo|grpo|kto|rloo)\b|\b(?:sft|dpo|grpo|rloo)config\(",
        {
            **_TRAINER,
            "length": "max_length",
            "completion_length": "max_completion_length",
            "map_workers": "dataset_num_proc",
            "lora": "peft_config=LoraConfig()",
            "engine_share": "vllm_gpu_memory_utilization",
            "engine_length": "vllm_max_model_length",
            "engine_parallel": "vllm_tensor_parallel_size",
            "engine_sleep": "vllm_enable_sleep_mode=True",
            "engine_server": 'vllm_mode="server"',
        },
    ),
    Tool(
        "Megatron",
        "trainer",
        r"megatron/(?:training|core|legacy|model)\b",
        r"pretrain_gpt\.py|actor\.megatron\.|^ *recompute_granularity \.{3}",
        {
            "batch": "--micro-batch-size",
            "eval_batch": "--micro-batch-size",
            "length": "--seq-length",
            "workers": "--num-workers",
            "checkpointing": "--recompute-granularity full --recompute-method uniform "
            "--recompute-num-layers 1",
            "fused_loss": "--cross-entropy-loss-fusion",
            "efficient_attention": "--attention-backend flash",
            "sharded_optimizer": "--use-distributed-optimizer",
            "offload": "--optimizer-cpu-offload --use-precision-aware-optimizer",
            "16bit_compute": "--bf16",
            "model_parallel": "--tensor-model-parallel-size",
            "sequence_parallel": "--context-parallel-size",
            "sharded_save": "--ckpt-format torch_dist",
        },
        ("fused_optimizer",),
    ),
    Tool(
        "Lightning",
        "trainer",
        r"(?:lightning/pytorch|pytorch_lightning)/(?:trainer|loops|strategies|callbacks)/",
        r"^gpu available: true.{0,20}used: true",
        {
            "16bit_compute": 'Trainer(precision="bf16-mixed")',
            "16bit_weights": 'Trainer(precision="bf16-true")',
            "sharded_weights": 'Trainer(strategy="fsdp")',
            "offload": 'Trainer(strategy="deepspeed_stage_3_offload")',
            "sharded_save": 'FSDPStrategy(state_dict_type="sharded")',
        },
    ),
    Tool(
        "Trainer",
        "trainer",
        r"transformers/trainer(?:_seq2seq)?\.py",
        r"per_device_train_batch_size|\[\w+\|trainer\.py:|'train_runtime'|trainingarguments\(",
        _TRAINER,
    ),
    Tool(
        "DeepSpeed",
        "trainer",
        r"deepspeed/runtime/",
        r"deepspeedengine configuration|zero stage \d optimizer|--deepspeed\b|--zero_stage"
        r"|zero_optimization",
        {
            "batch": "train_micro_batch_size_per_gpu",
            "sharded_weights": '"zero_optimization": {"stage": 3}',
            "offload": '"offload_optimizer": {"device": "cpu"}',
            "weight_offload": '"offload_param": {"device": "cpu"}',
            "buckets": "reduce_bucket_size",
            "sharded_save": '"stage3_gather_16bit_weights_on_model_save": false',
            "lean_loading": "deepspeed.zero.Init()",
        },
    ),
    Tool(
        "SGLang",
        "engine",
        r"sglang/(?:srt/|launch_server)",
        r"sglang\.launch_server|\bsglang serve|serverargs\(|mem.fraction.static"
        r"|rollout\.name=sglang",
        {
            "engine_share": "--mem-fraction-static",
            "engine_length": "--context-length",
            "engine_sequences": "--max-running-requests",
            "engine_tokens": "--chunked-prefill-size",
            "engine_parallel": "--tp-size",
            "eager": "--disable-decode-cuda-graph --disable-prefill-cuda-graph",
            "8bit_cache": "--kv-cache-dtype fp8_e5m2",
            "quantized": "--quantization fp8",
            "weight_offload": "--cpu-offload-gb",
        },
    ),
    Tool(
        "vLLM",
        "engine",
        r"vllm(?:_ascend)?/(?:v1|engine|worker|executor|model_executor|entrypoints|device_allocator"
        r"|compilation|attention|distributed|lora)/",
        r"\bvllm serve|vllm\.entrypoints|initializing an? (?:v\d )?llm engine|non-default args:"
        r"|vllm api server|use_vllm\W{1,4}true|--use_vllm(?!\W{1,4}false)|rollout\.name=vllm"
        r"|cumem_allocator|gpu kv cache (?:size|usage)|# (?:gpu|cuda) blocks:",
        {
            "engine_share": "--gpu-memory-utilization",
            "engine_length": "--max-model-len",
            "engine_sequences": "--max-num-seqs",
            "engine_tokens": "--max-num-batched-tokens",
            "engine_parallel": "--tensor-parallel-size",
            "engine_media": "--limit-mm-per-prompt",
            "engine_sleep": "enable_sleep_mode=True",
            "eager": "--enforce-eager",
            "8bit_cache": "--kv-cache-dtype fp8",
            "quantized": "--quantization fp8",
            "weight_offload": "--cpu-offload-gb",
        },
    ),
    Tool(
        "ComfyUI",
        "images",
        r"/comfy(?:_extras)?/[\w/]+\.py|comfyui[^/]*/(?:execution|nodes)\.py",
        r"^got prompt$|got an oom, unloading all|you ran out of memory on your gpu"
        r"|set vram state to:|# comfyui error report",
        {
            "weight_offload": "--lowvram",
            "sequential_offload": "--novram",
            "quantized": "--fp8_e4m3fn-unet",
            "efficient_attention": "--use-pytorch-cross-attention",
            "tiled_vae": "VAE Decode (Tiled)",
        },
        ("16bit_weights",),
    ),
    Tool(
        "Stable Diffusion web UI",
        "images",
        r"modules/(?:processing|txt2img|img2img|sd_samplers\w*|sd_models|sd_hijack\w*)\.py",
        r"launching web ui with arguments",
        {"weight_offload": "--medvram", "efficient_attention": "--opt-sdp-attention"},
        ("16bit_weights",),
    ),
    Tool(
        "a diffusion sampler",
        "images",
        r"/(?:ddim|plms)\.py:|k_diffusion/sampling\.py|:(?:p|ddim)_sample_loop\w*:",
        r"^(?:ddim|plms) sampler:",
        {},
    ),
    Tool(
        "diffusers",
        "images",
        r"diffusers/(?:modular_)?pipelines/",
        r"loading pipeline components",
        {
            "weight_offload": "pipe.enable_model_cpu_offload()",
            "sequential_offload": "pipe.enable_sequential_cpu_offload()",
            "tiled_vae": "pipe.vae.enable_tiling()",
            "16bit_weights": "torch_dtype=torch.bfloat16",
        },
    ),
]
BY_NAME = {tool.name: tool for tool in TOOLS}
