"""What a backend for an accelerator does for a patched module, as far as is known."""

from hmc_kernels._backends.device.backend import DeviceBackend
from hmc_kernels._backends.multicore import library as multicore
from hmc_kernels._core.dispatch import Choice
from hmc_patches.core.state import Patch
from hmc_patches.core.weights import quantization_of
from hmc_patches.patcher import Step

#: The kernels that each kind of module calls. The first does most of its work.
_KERNELS = {
    "gate": ("route", "route_backward"),
    "experts": ("moe_ffn", "moe_ffn_backward"),
    "hyper_connection": ("mhc", "mhc_backward"),
    "attention": ("mla", "mla_backward", "indexer", "indexer_kl", "pair_rotary"),
    "loss": ("cross_entropy",),
    "norm": ("rms_norm", "rms_norm_backward"),
    "dense_attention": ("rotary",),
    "shared_expert": ("sigmoid_gate", "sigmoid_gate_backward"),
}
_STAYS = {"dense_attention": "the attention itself is torch's"}
_MEGAKERNELS = {"gate": "MegaGate", "experts": "MegaMoeExperts"}
ONLY_ON_CPUS = "only the CPU has fused kernels for this kind of layer, so torch's own run"


def _kernels(step: Step) -> tuple[str, ...]:
    if step.kind.name != "linear":
        return _KERNELS.get(step.kind.name, ())
    if quantization_of(step.module):
        return ("packed_linear",)
    trains = isinstance(step.outcome, Patch) and step.outcome.mxfp8
    return ("mxfp8_linear", "mxfp8_linear_backward") if trains else ()


def _megakernel(backend: DeviceBackend, kind: str) -> dict[str | None, None]:
    library = multicore.load() if backend.name == "ascend" else ""
    return {} if isinstance(library, str) else library.outcomes.get(_MEGAKERNELS.get(kind, ""), {})


def choice_on(backend: DeviceBackend, step: Step) -> Choice:
    """Limits show only in a call. They are noted for the process, so all modules of a kind share them."""
    if not (names := _kernels(step)):
        return Choice("reference", ONLY_ON_CPUS)
    if isinstance(kernel := backend.kernel(names[0]), str):
        return Choice("reference", kernel)
    notes = [
        f"{'some calls of ' if name in backend.ran else ''}{name} ran on reference: {reason}"
        for name in names
        for reason in backend.fallbacks.get(name, ())
    ]
    notes += [note for name in names for note in backend.notes.get(name, ())]
    notes += [_STAYS[step.kind.name]] if step.kind.name in _STAYS else []
    outcomes = _megakernel(backend, step.kind.name)
    notes += [f"hyper_multicore was not used: {why}" if why else "on hyper_multicore" for why in outcomes]
    ran = None in outcomes or names[0] in backend.ran or not backend.fallbacks.get(names[0])
    return Choice(backend.name if ran else "reference", "; ".join(notes) or None)
