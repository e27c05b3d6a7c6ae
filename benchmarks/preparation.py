"""What the main benchmark does before it times anything. The imports are local, so the parent process stays small."""

from pathlib import Path

import numpy as np

from .workloads import LORA_RANK, LORA_TARGETS


def model_file(name: str, scratch: Path) -> Path:
    """The export to run. SmolLM2 gets its adapters, and their first values lie beside it for PyTorch."""
    import suture

    from .exported import smollm2_with_cache
    from .models import export

    if name == "smollm2-cache":
        return smollm2_with_cache(pretrained=False)
    path = export(name, "torchscript", pretrained=False)
    if name != "smollm2":
        return path
    adapted = suture.passes.Pipeline([suture.passes.LoRA(LORA_TARGETS, LORA_RANK)]).run(path)
    suture.save(adapted, path := scratch / "adapted.onnx")
    np.savez(path.with_suffix(".npz"), **{k: v.values for k, v in adapted.initializers.items() if ".lora_A" in k})
    return path
