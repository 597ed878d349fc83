# Several machines, for DDP or --expert-parallel. For FSDP2, take the type and fsdp_config of fsdp2.yaml.
# Run the command on each, with its own --machine_rank and the first one's address in --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # over all machines
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
use_cpu: false
