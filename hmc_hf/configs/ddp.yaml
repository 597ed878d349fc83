# One machine, with a whole model in each process. It also launches --expert-parallel.
# MULTI_GPU only picks the launcher: the processes take the devices that they find, or else CPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 8  # or --num_processes
use_cpu: false
