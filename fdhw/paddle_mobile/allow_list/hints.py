"""Attributes that have no bearing on what an operator computes in plain float32."""

from __future__ import annotations

import re

_ENGINES = "cudnn|cublas|cutlass|miopen|mkldnn|onednn|dnnl|tensorrt|trt|xpu|npu|mlu|ipu"

# Each kind of name, with the values for which it is harmless, or None for any value.
_KINDS: dict[str, tuple[object, ...] | None] = {
    # Paddle's own notes, and the ranges that its quantisers observed.
    r"op_\w+|name|is_test|with_quant_attr|(out|[A-Z][A-Za-z]*\d+)_threshold": None,
    r"quantization_type|(activation|weight)_bits|skip_quant": None,
    # Which other engine to use, and how to tune it.
    rf"(\w+_)?({_ENGINES})(_\w+)?|use_(quantizer|addto)|[xy]_data_format": None,
    r"exhaustive_search|workspace_size_MB|force_fp32_output": None,
    # Their fusions and int8 scales, while those are off, and the settings of such fusions.
    r"fuse_(alpha|beta|\w+_threshold)": None,
    r"fused?_\w+": (False, "", ()),
    r"[Ss]cale_(in|out|x|y|weights)(_\w+)?": (1, (1,)),
    r"data_(format|layout)": ("NCHW", "AnyLayout"),
}
_PATTERNS = [(re.compile(names), harmless) for names, harmless in _KINDS.items()]


def is_hint(name: str, value: object) -> bool:
    """Tell whether an attribute can be ignored, on whatever operator."""
    for pattern, harmless in _PATTERNS:
        if pattern.fullmatch(name):
            return harmless is None or value in harmless
    return False
