"""Makes an unpatched vLLM follow the bucket in NORIA_BUCKET. docs/vllm.md describes how.

vllm serve MODEL --middleware noria.vllm.Middleware --worker-extension-cls noria.vllm.WorkerExtension
"""

from noria.vllm.middleware import Middleware
from noria.vllm.worker import WorkerExtension

__all__ = ["Middleware", "WorkerExtension"]
