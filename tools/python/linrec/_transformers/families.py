"""The families of models, by their folder in `transformers.models`."""

import importlib
import sys
from types import ModuleType
from typing import NamedTuple

from . import kinds
from .kinds import Kind


class Family(NamedTuple):
    models: list[str]
    """The classes that look for packed samples: the backbone, and any class around it that would
    drop the keywords that mark them, or build the masks itself."""
    layers: dict[str, Kind]
    """Every class other than attention that carries anything from one token to the next."""


def _family(*models: str, **layers: Kind) -> Family:
    return Family(list(models), layers)


# fmt: off
FAMILIES = {
    "bailing_hybrid":   _family("BailingHybridModel", BailingHybridDeltaAttention=kinds.BAILING),
    "bamba":            _family("BambaModel", BambaMixer=kinds.MAMBA2),
    "falcon_h1":        _family("FalconH1Model", FalconH1Mixer=kinds.MAMBA2),
    "falcon_mamba":     _family("FalconMambaModel", "FalconMambaForCausalLM",
                                FalconMambaMixer=kinds.MAMBA),
    "glm5_next":        _family("Glm5NextTextModel", "Glm5NextModel",
                                Glm5NextTextLinearAttention=kinds.KIMI),
    "granitemoehybrid": _family("GraniteMoeHybridModel", GraniteMoeHybridMambaLayer=kinds.MAMBA2),
    "inkling":          _family("InklingTextModel", "InklingModel",
                                InklingShortConvolution=kinds.INKLING),
    "jamba":            _family("JambaModel", JambaMambaMixer=kinds.MAMBA),
    "kimi_linear":      _family("KimiLinearModel", KimiLinearDeltaAttention=kinds.KIMI),
    "lfm2":             _family("Lfm2Model", Lfm2ShortConv=kinds.LFM),
    "lfm2_moe":         _family("Lfm2MoeModel", Lfm2MoeShortConv=kinds.LFM),
    "lfm3":             _family("Lfm3Model", Lfm3ShortConv=kinds.LFM),
    "mamba":            _family("MambaModel", "MambaForCausalLM", MambaMixer=kinds.MAMBA),
    "mamba2":           _family("Mamba2Model", "Mamba2ForCausalLM", Mamba2Mixer=kinds.MAMBA2),
    "minimax":          _family("MiniMaxModel", MiniMaxLightningAttention=kinds.LIGHTNING),
    "nemotron_h":       _family("NemotronHModel", NemotronHMamba2Mixer=kinds.MAMBA2),
    "olmo_hybrid":      _family("OlmoHybridModel", OlmoHybridGatedDeltaNet=kinds.OLMO),
    "qwen3_5":          _family("Qwen3_5TextModel", Qwen3_5GatedDeltaNet=kinds.QWEN),
    "qwen3_5_moe":      _family("Qwen3_5MoeTextModel", Qwen3_5MoeGatedDeltaNet=kinds.QWEN),
    "qwen3_next":       _family("Qwen3NextModel", Qwen3NextGatedDeltaNet=kinds.QWEN_NEXT),
    "qwen4":            _family("Qwen4TextModel", Qwen4TextGatedDeltaNet=kinds.QWEN),
    "qwen4_exp":        _family("Qwen4ExpTextModel", Qwen4ExpTextGatedDeltaNet=kinds.QWEN,
                                Qwen4ExpTextPLELayer=kinds.DILATED),
    "qwen4_moe":        _family("Qwen4MoeTextModel", Qwen4MoeTextGatedDeltaNet=kinds.QWEN,
                                Qwen4MoeTextPLELayer=kinds.DILATED),
    "rwkv":             _family("RwkvModel", "RwkvForCausalLM", RwkvSelfAttention=kinds.RWKV_TIME,
                                RwkvFeedForward=kinds.RWKV_CHANNEL),
    "zamba":            _family("ZambaModel", ZambaMambaMixer=kinds.ZAMBA),
    "zamba2":           _family("Zamba2Model", Zamba2MambaMixer=kinds.MAMBA2),
}
# fmt: on


def _module_name(family: str) -> str:
    return f"transformers.models.{family}.modeling_{family}"


def source_of(family: str) -> ModuleType:
    return importlib.import_module(_module_name(family))


def imported_families() -> list[str]:
    return [family for family in FAMILIES if _module_name(family) in sys.modules]


def patched_classes(family: str) -> dict[type, Kind | None]:
    """The family's layers with their kinds, and its models with None.

    The gated norm is found by the end of its name, since the rest differs between versions.
    """
    row, members = FAMILIES[family], vars(source_of(family))
    names: dict[str, Kind | None] = {**dict.fromkeys(row.models), **row.layers}
    for kind in row.layers.values():
        if kind.norm:
            names.update({name: kind.norm for name in members if name.endswith("RMSNormGated")})
    return {members[name]: kind for name, kind in names.items() if members.get(name)}
