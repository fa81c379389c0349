"""GPU names: from what people type and what drivers report to one short name."""

from __future__ import annotations

import re

from gpurun.core.patterns import deferred

ANY = "any"
NONE = "none"

_VENDOR_WORDS = {"NVIDIA", "TESLA", "GEFORCE", "QUADRO"}
_KINDS = {("A100", "A100-40GB"), ("A100", "A100-80GB"), ("A10", "A10G")}
_SLICE = deferred(r"(?i)(.+?)[\s_-]+(?:MIG[\s_-]+)?((?:\d+c\.)?\d+g\.\d+gb\S*)")
_DATA_CENTRE = deferred(r"(GH|GB|[ABHKLMPTV])\d{1,3}[GS]?")


def short_name(text: str) -> str:
    """`H100` for `h100`, `nvidia-h100` and `NVIDIA H100 80GB HBM3`.

    An A100 keeps its memory size, and a MIG slice its profile: `H100-1g.10gb`.
    """
    if part := _SLICE.fullmatch(text.strip()):
        return f"{short_name(part[1])}-{part[2].lower()}"
    if text.strip().lower() in (ANY, NONE):
        return text.strip().lower()
    words = [word for word in re.split(r"[\s_-]+", text.strip().upper()) if word not in _VENDOR_WORDS]
    if not words:
        return text
    if words[0] == "A100":
        return "-".join(["A100", *(word for word in words if word in ("40GB", "80GB"))])
    if _DATA_CENTRE.fullmatch(words[0]):
        return words[0]
    name = re.sub(r"^(RTX|GTX)(?=[^-])", r"\1-", "-".join(words))
    return re.sub(r"-(BLACKWELL|GENERATION|LAPTOP).*", "", name)


def satisfies(name: str, wanted: str) -> bool:
    """Whether a card with this short name is what one entry of a spec's list asks for."""
    if (part := _SLICE.fullmatch(name)) and (asked := _SLICE.fullmatch(wanted)):
        return part[2] == asked[2] and satisfies(part[1], asked[1])
    return wanted in (ANY, name) or (wanted, name) in _KINDS
