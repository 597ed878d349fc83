# One machine, with weights, gradients and optimizer sharded over its processes.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 8  # or --num_processes
use_cpu: false
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: true  # only the first process reads the weights
  fsdp_state_dict_type: FULL_STATE_DICT
