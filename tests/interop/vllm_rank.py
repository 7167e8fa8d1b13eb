"""One of vLLM's workers with an engine around it, which loads one model after another. It runs in vLLM's environment.

A server takes a minute to start, nearly all of it for imports. Each line of input is a call, and gets a line in reply.
"""

import gc
import hashlib
import json
import os
import sys
import time

replies = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import torch  # noqa: E402
import vllm  # noqa: E402
from vllm.distributed import cleanup_dist_env_and_memory  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402

# It would import everything again for each new family.
registry._run_in_subprocess = lambda inspect: inspect()


class Rank:
    def load(self, model, options, port):
        self.engine = None
        gc.collect()
        cleanup_dist_env_and_memory()
        os.environ["MASTER_PORT"] = str(port)
        self.engine = vllm.LLM(
            model,
            tensor_parallel_size=2,
            distributed_executor_backend="external_launcher",
            worker_extension_cls="noria.vllm.WorkerExtension",
            enforce_eager=True,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=20_000_000,
            max_num_seqs=4,
            max_num_batched_tokens=512,
            **options,
        )

    def run(self, *job):
        self.engine.collective_rpc("noria_begin", args=job)
        while not (outcome := self.engine.collective_rpc("noria_outcome")[0]):
            time.sleep(0.01)
        return outcome

    def write(self):
        return self.engine.collective_rpc("noria_write")[0]

    def parameters(self):
        def digests(model):
            raw = {name: each.data.flatten().view(torch.uint8).numpy() for name, each in model.named_parameters()}
            return {name: hashlib.sha256(content).hexdigest() for name, content in raw.items()}

        return self.engine.apply_model(digests)[0]

    def logprobs(self, prompt):
        sampling = vllm.SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=5, prompt_logprobs=1)
        [result] = self.engine.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
        positions = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        return [{token: each.logprob for token, each in position.items()} for position in positions]


rank = Rank()
for line in sys.stdin:
    method, *arguments = json.loads(line)
    print(json.dumps(getattr(rank, method)(*arguments)), file=replies)
