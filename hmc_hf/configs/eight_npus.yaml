# One machine with eight Ascend NPUs, over HCCL. It also launches --expert-parallel. It has not run on NPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_NPU
num_processes: 8  # or --num_processes
gpu_ids: all  # or, say, "0,1,2,3": accelerate passes them on as ASCEND_RT_VISIBLE_DEVICES
use_cpu: false
