# One GPU, NPU or CPU.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
use_cpu: false
