"""The family table. The patcher, the docs' support table and the parity tests all read it.

A class name only says what to try: a module is swapped once a probe shows that it computes what its row says.
"""

from hmc_patches.families import presets as f
from hmc_patches.families.specs import Experts, Family, Gate, Stock

_NORMED = Stock("it normalises each expert's output before weighing it")

FAMILIES = (
    Family("afmoe", {"AfmoeTokenChoiceRouter": f.AFMOE}, {"AfmoeExperts": f.PLAIN}),
    Family("aria_text", {"AriaTextTopKRouter": f.TOP_LOGITS}, {"AriaExperts": f.PLAIN}),
    Family("axk1", {"AXK1TopkRouter": f.DEEPSEEK_V3}, {"AXK1Experts": f.PLAIN}),
    Family("axk2", {"AXK2TopkRouter": f.DEEPSEEK_V3.replace(group_fill=0.0)}, {"AXK2Experts": f.PLAIN}),
    Family(
        "bailing_hybrid",
        {"BailingHybridTopkRouter": f.DEEPSEEK_V3},
        {"BailingHybridExperts": f.LIMITED_AFTER},
    ),
    Family("beam", {"BeamTopKRouter": f.DEEPSEEK_V3.replace(scale=1.0)}, {"BeamExperts": f.PLAIN}),
    Family("cohere2_moe", {"Cohere2MoeTopKRouter": f.COHERE}, {"Cohere2MoeExperts": f.PLAIN}),
    Family(
        "dbrx",
        {"DbrxRouter": Stock("it returns only logits, and its parent picks the experts")},
        {"DbrxExperts": Stock("its weights are three flat matrices")},
    ),
    Family(
        "deepseek_ocr2", {"DeepseekOcr2TextTopkRouter": f.DEEPSEEK_V2}, {"DeepseekOcr2TextExperts": f.PLAIN}
    ),
    Family("deepseek_v2", {"DeepseekV2TopkRouter": f.DEEPSEEK_V2}, {"DeepseekV2Experts": f.PLAIN}),
    Family("deepseek_v3", {"DeepseekV3TopkRouter": f.DEEPSEEK_V3}, {"DeepseekV3Experts": f.PLAIN}),
    Family("deepseek_v32", {"DeepseekV32TopkRouter": f.DEEPSEEK_V3}, {"DeepseekV32Experts": f.PLAIN}),
    Family(
        "deepseek_v4",
        {"DeepseekV4HashRouter": f.DEEPSEEK_V4_HASH, "DeepseekV4TopKRouter": f.DEEPSEEK_V4},
        {"DeepseekV4Experts": f.LIMITED},
    ),
    Family("doge", {}, {"DogeCDMoE": Stock("its experts are embedding rows, and it routes them itself")}),
    Family("dots1", {"Dots1TopkRouter": f.DEEPSEEK_V3}, {"Dots1Experts": f.PLAIN}),
    Family("dots3_note_text", {"Dots3NoteTextTopkRouter": f.DEEPSEEK_V3}, {"Dots3NoteExperts": f.PLAIN}),
    Family("ergo", {"ErgoTopkRouter": f.ERGO}, {"ErgoExperts": _NORMED}),
    Family("ernie4_5_moe", {"Ernie4_5_MoeTopKRouter": f.ERNIE}, {"Ernie4_5_MoeExperts": f.PLAIN}),
    Family(
        "ernie4_5_vl_moe", {"Ernie4_5_VLMoeMoeTopKRouter": f.ERNIE}, {"Ernie4_5_VLMoeMoeExperts": f.PLAIN}
    ),
    Family("exaone_moe", {"ExaoneMoeTopkRouter": f.DEEPSEEK_V3}, {"ExaoneMoeExperts": f.PLAIN}),
    Family("flex_olmo", {"FlexOlmoTopKRouter": f.SOFTMAX_CONFIGURED}, {"FlexOlmoExperts": f.PLAIN}),
    Family("flint", {"FlintTopKRouter": f.FLINT}, {"FlintExperts": f.PLAIN}),
    Family(
        "gemma4_text",
        {"Gemma4TextRouter": Stock("it normalises its input, scales by expert and returns probabilities")},
        {"Gemma4TextExperts": f.PLAIN},
    ),
    Family("glm4_moe", {"Glm4MoeTopkRouter": f.DEEPSEEK_V3}, {"Glm4MoeExperts": f.PLAIN}),
    Family("glm4_moe_lite", {"Glm4MoeLiteTopkRouter": f.DEEPSEEK_V3}, {"Glm4MoeLiteExperts": f.PLAIN}),
    Family("glm4v_moe", {"Glm4vMoeTextTopkRouter": f.DEEPSEEK_V3}, {"Glm4vMoeTextExperts": f.PLAIN}),
    Family("glm5_next", {"Glm5NextTextTopkRouter": f.DEEPSEEK_V3}, {"Glm5NextTextExperts": f.LIMITED_SILU}),
    Family("glm_moe_dsa", {"GlmMoeDsaTopkRouter": f.DEEPSEEK_V3}, {"GlmMoeDsaExperts": f.PLAIN}),
    Family(
        "gpt_oss",
        {"GptOssTopKRouter": f.TOP_LOGITS.replace(has_logit_bias=True)},
        {"GptOssExperts": f.GPT_OSS},
    ),
    Family("granitemoe", {"GraniteMoeTopKRouter": f.GRANITE}, {"GraniteMoeExperts": f.PLAIN}),
    Family("granitemoe_swa", {"GraniteMoeSWATopKRouter": f.GRANITE}, {"GraniteMoeSWAExperts": f.PLAIN}),
    Family(
        "granitemoehybrid", {"GraniteMoeHybridTopKRouter": f.GRANITE}, {"GraniteMoeHybridExperts": f.PLAIN}
    ),
    Family(
        "granitemoeshared", {"GraniteMoeSharedTopKRouter": f.GRANITE}, {"GraniteMoeSharedExperts": f.PLAIN}
    ),
    Family(
        "hunyuan_v1_moe",
        {"HunYuanMoEV1Gate": f.SOFTMAX.replace(child="wg", project_in="weight")},
        {"HunYuanMoEV1Experts": f.PLAIN},
    ),
    Family("hy_v3", {"HYV3TopKRouter": f.HY_V3}, {"HYV3Experts": f.PLAIN}),
    Family("hy_v4", {"HYV4TopkRouter": f.DEEPSEEK_V3}, {"HYV4Experts": f.LIMITED_SILU}),
    Family("hy_v4_vl", {"HYV4VLTopkRouter": f.DEEPSEEK_V3}, {"HYV4VLExperts": f.LIMITED_SILU}),
    Family("inkling2_loop_text", {"Inkling2LoopTopKRouter": f.INKLING}, {"Inkling2LoopExperts": f.CAPPED}),
    Family("inkling2_text", {"Inkling2TopKRouter": f.INKLING}, {"Inkling2Experts": f.CAPPED}),
    Family(
        "inkling_text",
        {"InklingTopkRouter": Stock("it normalises together with the shared experts")},
        {"InklingExperts": f.PLAIN},
    ),
    Family(
        "jamba",
        {"JambaTopKRouter": f.SOFTMAX.replace(normalize=False, weights_dtype="input")},
        {"JambaExperts": f.PLAIN},
    ),
    Family(
        "jetmoe",
        {"JetMoeTopKGating": Stock("it returns rows sorted by expert")},
        {"JetMoeParallelExperts": Stock("each module is one projection, of rows already sorted")},
    ),
    Family("kimi_linear", {"KimiLinearTopkRouter": f.DEEPSEEK_V3}, {"KimiLinearExperts": f.PLAIN}),
    Family("kolibri1", {"Kolibri1TopKRouter": f.KOLIBRI}, {"Kolibri1Experts": f.PLAIN}),
    Family("kolibri1_1", {"Kolibri1_1TopKRouter": f.KOLIBRI}, {"Kolibri1_1Experts": f.PLAIN}),
    Family("laguna", {"LagunaTopKRouter": f.LAGUNA}, {"LagunaExperts": f.PLAIN}),
    Family(
        "lara_mini",
        {"LaraMiniTopKRouter": f.SOFTMAX_CONFIGURED.replace(project_in="float32", weights_dtype="input")},
        {"LaraMiniExperts": f.PLAIN},
    ),
    Family("lfm2_moe", {"Lfm2MoeTopKRouter": f.LFM2}, {"Lfm2MoeExperts": f.PLAIN}),
    Family(
        "llama4_text",
        {"Llama4Router": Stock("it returns a score for every expert")},
        {"Llama4TextExperts": Stock("it runs every expert, and weighs their input")},
    ),
    Family("longcat_flash", {"LongcatFlashTopkRouter": f.LONGCAT}, {"LongcatFlashExperts": f.PLAIN}),
    Family("mellum", {"MellumTopKRouter": f.SOFTMAX_CONFIGURED}, {"MellumExperts": f.PLAIN}),
    Family("mimo_v2_flash", {"MiMoV2FlashTopkRouter": f.DEEPSEEK_V3}, {"MiMoV2FlashExperts": f.PLAIN}),
    Family(
        "minicpm5_moe",
        {"MiniCPM5MoeTopkRouter": f.DEEPSEEK_V3.replace(autocast=False)},
        {"MiniCPM5MoeExperts": f.PLAIN},
    ),
    Family("minimax", {"MiniMaxTopKRouter": f.MIXTRAL}, {"MiniMaxExperts": f.PLAIN}),
    Family(
        "minimax_m2",
        {"MiniMaxM2TopKRouter": f.MINIMAX.replace(bias=None, argument=f.BIAS)},
        {"MiniMaxM2Experts": f.PLAIN},
    ),
    Family("minimax_m3_vl_text", {"MiniMaxM3VLTopKRouter": f.MINIMAX}, {"MiniMaxM3VLExperts": f.MINIMAX_M3}),
    Family(
        "mistral4",
        {"Mistral4TopkRouter": f.MISTRAL.replace(normalize=f.IF_CONFIGURED)},
        {"Mistral4Experts": f.PLAIN},
    ),
    Family(
        "mistral_large4",
        {"MistralLarge4TextTopkRouter": f.MISTRAL.replace(project_in="float32")},
        {"MistralLarge4TextExperts": f.PLAIN},
    ),
    Family("mixtral", {"MixtralTopKRouter": f.MIXTRAL}, {"MixtralExperts": f.PLAIN}),
    Family("muse_spark", {"MuseSparkTopkRouter": f.MUSE}, {"MuseSparkExperts": _NORMED}),
    Family("nemotron_h", {"NemotronHTopkRouter": f.DEEPSEEK_V3}, {"NemotronHExperts": f.PLAIN}),
    Family("olmoe", {"OlmoeTopKRouter": f.SOFTMAX_CONFIGURED}, {"OlmoeExperts": f.PLAIN}),
    Family("param2moe", {"Glm4MoeTopkRouter": f.DEEPSEEK_V3}, {"Glm4MoeExperts": f.PLAIN}),
    Family(
        "phimoe",
        {"PhimoeTopKRouter": Stock("it routes by sparsemixer, which samples in training")},
        {"PhimoeExperts": f.PLAIN},
    ),
    Family("qwen2_moe", {"Qwen2MoeTopKRouter": f.SOFTMAX_CONFIGURED}, {"Qwen2MoeExperts": f.PLAIN}),
    Family("qwen3_5_moe_text", {"Qwen3_5MoeTopKRouter": f.SOFTMAX}, {"Qwen3_5MoeExperts": f.PLAIN}),
    Family("qwen3_moe", {"Qwen3MoeTopKRouter": f.SOFTMAX_CONFIGURED}, {"Qwen3MoeExperts": f.PLAIN}),
    Family("qwen3_next", {"Qwen3NextTopKRouter": f.SOFTMAX_CONFIGURED}, {"Qwen3NextExperts": f.PLAIN}),
    Family("qwen3_vl_moe", {"Qwen3VLMoeTextTopKRouter": f.SOFTMAX}, {"Qwen3VLMoeTextExperts": f.PLAIN}),
    Family(
        "qwen4_exp_text", {"Qwen4ExpTextTopKRouter": f.SOFTMAX_CONFIGURED}, {"Qwen4ExpTextExperts": f.PLAIN}
    ),
    Family(
        "qwen4_moe_text", {"Qwen4MoeTextTopKRouter": f.SOFTMAX_CONFIGURED}, {"Qwen4MoeTextExperts": f.PLAIN}
    ),
    Family("sarvam_mla", {"DeepseekV3TopkRouter": f.DEEPSEEK_V3}, {"DeepseekV3Experts": f.PLAIN}),
    Family("sarvam_moe", {"Glm4MoeTopkRouter": f.DEEPSEEK_V3}, {"Glm4MoeExperts": f.PLAIN}),
    Family("solar_open", {"SolarOpenTopkRouter": f.DEEPSEEK_V3}, {"SolarOpenExperts": f.PLAIN}),
    Family("step3p7", {"Step3p7TopKRouter": f.MINIMAX}, {"Step3p7Experts": f.LIMITED_AFTER}),
    Family(
        "unlimited_ocr", {"UnlimitedOcrTextTopkRouter": f.DEEPSEEK_V2}, {"UnlimitedOcrTextExperts": f.PLAIN}
    ),
    Family(
        "zaya",
        {"ZayaRouter": Stock("it is an MLP with state from the previous layer")},
        {"ZayaExperts": f.PLAIN},
    ),
)

GATES: dict[str, Gate | Stock] = {name: row for family in FAMILIES for name, row in family.gates.items()}
EXPERTS: dict[str, Experts | Stock] = {
    name: row for family in FAMILIES for name, row in family.experts.items()
}
