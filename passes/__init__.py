"""Graph-to-graph passes, and the pipeline that orders, checks and dumps them. Nothing here imports JAX."""

from .assign_streams import AssignStreams
from .base import Pass
from .channels_last import ChannelsLast
from .expose import Expose
from .fuse_attention import FuseAttention
from .gradient import Gradient
from .layout_external_data import LayoutExternalData
from .lora import LoRA, MergeLoRA
from .loss import Loss
from .mixed_precision import MixedPrecision
from .modes import InferenceMode, TrainingMode
from .pipeline import Pipeline
from .recompute import Recompute
from .rows import EliminateDeadRows
from .share_initializers import ShareInitializers
from .simplify import Simplify
from .tie import Tie
from .untie import Untie
from .widen_vector_products import WidenVectorProducts

__all__ = [
    "AssignStreams",
    "ChannelsLast",
    "EliminateDeadRows",
    "Expose",
    "FuseAttention",
    "Gradient",
    "InferenceMode",
    "LayoutExternalData",
    "LoRA",
    "Loss",
    "MergeLoRA",
    "MixedPrecision",
    "Pass",
    "Pipeline",
    "Recompute",
    "ShareInitializers",
    "Simplify",
    "Tie",
    "TrainingMode",
    "Untie",
    "WidenVectorProducts",
]
