"""All that hmc_patches uses of this package, beside its public names. It may change in any release."""

from hmc_kernels._backends import multicore
from hmc_kernels._backends.multicore.library import library_for
from hmc_kernels._compat import (
    PLAIN_TENSORS,
    dict_version,
    interception,
    is_before,
    needs_dispatcher,
    not_compiled,
    same_layouts,
    storage_users,
)
from hmc_kernels._core.binding import apply_and_bind, has_storage, launch_bound
from hmc_kernels._core.callers import is_tracking_hook, running
from hmc_kernels._core.checks import FLOATS, QUANTIZABLE
from hmc_kernels._core.disk_tensor import DiskTensor
from hmc_kernels._core.dispatch import choose, has_fused_kernel
from hmc_kernels._core.kernel import Matmul
from hmc_kernels._core.keys import Keys, check_offsets
from hmc_kernels._core.lora import LoRAWeights
from hmc_kernels._core.observers import is_recorded
from hmc_kernels._core.operator import compute_dtype, needs_gradient
from hmc_kernels._core.quantized import BLOCK, QuantizedWeight, version_1_format
from hmc_kernels._core.shared_spans import spans_follow_from
from hmc_kernels._core.strides import EMPTY
from hmc_kernels._diagnostics.profile import session
from hmc_kernels._diagnostics.profile.transfers import CommSpan
from hmc_kernels._fallback import warn_once
from hmc_kernels._ops.attention import FEW_QUERIES, Attended, Attention, attention_size
from hmc_kernels._ops.compress import Compress
from hmc_kernels._ops.head_loss import head_loss
from hmc_kernels._ops.indexer import Indexer, Picks
from hmc_kernels._ops.linear import (
    BatchedLinear,
    Linear,
    Projected,
    QuantizedLinear,
    has_few_rows,
    linear_size,
)
from hmc_kernels._ops.linear_attention import LinearAttention, next_conv_state
from hmc_kernels._ops.mla import Mla, latent_attention
from hmc_kernels._ops.moe_ffn import MoeFfn
from hmc_kernels._ops.quantize import dequantize
from hmc_kernels._ops.rms_norm import RmsNorm
from hmc_kernels._ops.rotary import PairRotary, Rotary, fits
from hmc_kernels._ops.route import Route
from hmc_kernels._ops.sigmoid_gate import SigmoidGate
from hmc_kernels._options import Norm, Scoring
from hmc_kernels._reference.common import argsort_ids
from hmc_kernels._steps.recorder import Moving, NoStageError, Recorder, is_recording_step, storage_of
from hmc_kernels._steps.stages import StageList
from hmc_kernels._versions import VersionError, installed, shortfall
