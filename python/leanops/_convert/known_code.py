"""The fingerprints of the transformers code that the fused blocks match: releases 5.15 to 5.27.

For a new release, `convert` names each class that it does not recognise, with its fingerprint. Read what changed in
that class, make the fused block follow if it must, add the fingerprint here, and run the tests under that release.
"""

KNOWN_CODE = {
    "BertSelfAttention": ("6081638c", "eb2fb06d"),
    "BertCrossAttention": ("f07d0d53", "afe06067"),
    "BertSelfOutput": ("dda38ef0",),
    "BertIntermediate": ("39b7ac39",),
    "BertOutput": ("dda38ef0",),
    "BertLayer": ("ece34de6", "e0902c0d"),
    "RobertaSelfAttention": ("6081638c", "eb2fb06d"),
    "RobertaCrossAttention": ("f07d0d53", "afe06067"),
    "RobertaSelfOutput": ("dda38ef0",),
    "RobertaIntermediate": ("39b7ac39",),
    "RobertaOutput": ("dda38ef0",),
    "RobertaLayer": ("ece34de6", "e0902c0d"),
    "DistilBertSelfAttention": ("4d4a184f",),
    "FFN": ("5bd78f19",),
    "TransformerBlock": ("1c0eab00",),
    "GPT2Attention": ("ecf24f3e", "730f9626"),
    "GPT2MLP": ("cdf0a614",),
    "GPT2Block": ("09ac3488", "5b8d3a64"),
    "ViTAttention": ("18f592ac",),
    "ViTMLP": ("fc7714fa",),
    "ViTLayer": ("6e38bb5e",),
    "T5LayerNorm": ("2cf8ece0",),
    "T5DenseActDense": ("e361db46",),
    "T5DenseGatedActDense": ("168c985d",),
    "T5LayerFF": ("17b42319",),
    "T5Attention": ("fbe8f267", "a6c00c76"),
    "T5LayerSelfAttention": ("44658b06", "fc05939a"),
    "T5LayerCrossAttention": ("3010faf7", "709168c8"),
    "T5Block": ("534e7f00", "fe49d988"),
    "create_position_bias_mask": ("b4019dce", "60aee5ec", "b6626c77"),
    "sdpa_attention_forward": ("9a2216c1", "d0fe0bd7", "3b0a9bed", "5db988a6", "f7252975"),
}
